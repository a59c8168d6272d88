"""Stand-ins for the compiled code that only a GPU build has, with its assumptions."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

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


def _zeros(operator, *args, **kwargs):
    """Zeros in the shape and layout of an operator's results."""
    is_nhwc = any(isinstance(x, torch.Tensor) and not x.is_contiguous() for x in args)

    def zeros(y):
        layout = torch.channels_last if is_nhwc and y.dim() == 4 else torch.contiguous_format
        return torch.empty(y.shape, dtype=y.dtype, memory_format=layout).zero_()

    shapes = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
    return tree_map_only(torch.Tensor, zeros, operator(*shapes, **kwargs))


WITHOUT_ARITHMETIC = {
    "aten::convolution": _zeros,
    "aten::convolution_backward": _zeros,
    "aten::addmm": _zeros,
    "aten::mm": _zeros,
    "ilod::roi_align": lambda _, cells, grid, levels, side, step: cells[0].new_zeros(
        levels.numel(), side, side, cells[0].shape[-1]
    ),
    "ilod::roi_align_backward": lambda _, grad, *rest: grad.new_zeros(rest[3]),
    "ilod::nms": lambda _, boxes, groups, threshold, count: groups.new_zeros(len(boxes), count),
}
