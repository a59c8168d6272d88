"""Stand-ins for the compiled code that only a GPU build has, with its assumptions."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

_VISION = torch.ops.torchvision


def cudnn_convolution_relu(x, weight, bias, *geometry):
    return F.conv2d(x, weight, bias, *geometry).relu_()


def cudnn_convolution_add_relu(x, weight, residual, alpha, bias, *geometry):
    return F.conv2d(x, weight, bias, *geometry).add_(residual, alpha=alpha).relu_()


def _write_nchw(target, values):
    """Detectron2's kernels write through a raw pointer, whatever the strides of `target` are."""
    target.as_strided((target.numel(),), (1,)).copy_(values.flatten())


def _as_read(tensor):
    """The modulated kernels also read offsets and masks through raw pointers."""
    images = [x.as_strided((x.numel(),), (1,)).view(x.shape) for x in tensor]
    return torch.stack(images)


def _plain(x, weight, offset, sizes):
    """The arguments of torchvision's operators. Detectron2's sizes are width first."""
    _, _, stride_w, stride_h, pad_w, pad_h, dilation_w, dilation_h, groups, offset_groups = sizes
    geometry = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups
    return x, weight, offset, x.new_zeros(len(x), 1), x.new_zeros(len(weight)), *geometry, False


def _modulated(x, weight, offset, mask, sizes):
    if not (x.is_contiguous() and weight.is_contiguous()):
        raise RuntimeError("input tensor has to be contiguous")
    return x, weight, _as_read(offset), _as_read(mask), x.new_zeros(len(weight)), *sizes[2:10], True


def _forward(x, weight, offset, output, columns, ones, *sizes):
    _write_nchw(output, _VISION.deform_conv2d(*_plain(x, weight, offset, sizes[:10])))


def _backward_input(x, offset, grad, grad_x, grad_offset, weight, columns, *sizes):
    found = _VISION._deform_conv2d_backward(grad, *_plain(x, weight, offset, sizes[:10]))
    _write_nchw(grad_x, found[0])
    _write_nchw(grad_offset, found[2])


def _backward_filter(x, offset, grad, grad_weight, columns, ones, *sizes):
    found = _VISION._deform_conv2d_backward(grad, *_plain(x, grad_weight, offset, sizes[:10]))
    _write_nchw(grad_weight, found[1])


def _modulated_forward(x, weight, bias, ones, offset, mask, output, columns, *sizes):
    _write_nchw(output, _VISION.deform_conv2d(*_modulated(x, weight, offset, mask, sizes)))


def _modulated_backward(x, weight, bias, ones, offset, mask, columns, *rest):
    grad_x, grad_weight, _, grad_offset, grad_mask, grad, *sizes = rest
    found = _VISION._deform_conv2d_backward(grad, *_modulated(x, weight, offset, mask, sizes))
    for target, values in zip((grad_x, grad_weight, grad_offset, grad_mask), found, strict=False):
        _write_nchw(target, values)


DEFORMABLE = SimpleNamespace(
    deform_conv_forward=_forward,
    deform_conv_backward_input=_backward_input,
    deform_conv_backward_filter=_backward_filter,
    modulated_deform_conv_forward=_modulated_forward,
    modulated_deform_conv_backward=_modulated_backward,
)


def offsets_from_the_host(original):
    """Detectron2's `_create_grid_offsets` as main has it: computed on the host, and then copied."""

    def create(size, stride, offset, target):
        if isinstance(target, torch.Tensor):  # This is main.
            return original(size, stride, offset, target)
        return tuple(x.to(target) for x in original(size, stride, offset, torch.device("cpu")))

    return create


_LARGE = 200_000  # Elements. The kernels' own checks stay below this, and so are computed.
_RESULTS = {
    "ilod::roi_align": lambda cells, grid, levels, side, step: cells[0].new_empty(
        levels.numel(), side, side, cells[0].shape[-1]
    ),
    "ilod::roi_align_backward": lambda grad, *rest: grad.new_empty(rest[3]),
    "ilod::nms": lambda boxes, groups, threshold, count: groups.new_empty(len(boxes), count),
}


def without_arithmetic(operator, args, kwargs):
    """Allocate the results of an operator on large tensors, but leave out the computing.

    Small results are zeros, so that they can serve as indices. Large ones are never touched.
    """
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tensors]
    is_large = max(sizes, default=0) > (6000 if operator.name() == "ilod::nms" else _LARGE)
    if not is_large or operator.is_view or operator.name() == "aten::_lazy_clone":
        return operator(*args, **kwargs)
    if operator.name() == "aten::equal":
        return True
    if operator._schema.is_mutable:
        return kwargs.get("out", args[0]) if operator._schema.returns else None

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def allocate(x):
        if "convolution" in operator.name() and x.dim() == 4:  # Their meta kernels ignore layouts.
            x = x.contiguous(memory_format=torch.channels_last)
        result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        return result if x.numel() > _LARGE else result.zero_()

    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    kwargs = {key: x for key, x in kwargs.items() if key != "device"}
    shapes = _RESULTS.get(operator.name(), operator)(*args, **kwargs)
    return tree_map_only(torch.Tensor, allocate, shapes)
