import json

import pytest
import torch

from ilod import losses


@pytest.fixture
def cases(reference):
    values = json.loads(reference("loss-values.json").read_text())["losses"]
    return lambda name: values[name]["cases"]


def tensors(value, per_level):
    def one(x):
        return torch.tensor(x, dtype=torch.float64, requires_grad=True)

    return [one(level) for level in value] if per_level else one(value)


@pytest.mark.parametrize("case", range(3))
@pytest.mark.parametrize(
    ("name", "parts", "per_level"),
    [
        ("feature_distillation", ["features"], True),
        ("rpn_distillation", ["objectness", "deltas"], True),
        ("roi_distillation", ["logits", "deltas"], False),
        ("mma_rpn_distillation", ["objectness", "deltas"], True),
        ("mma_unbiased_roi_distillation", ["logits", "deltas"], False),
    ],
)
def test_values_and_gradients_match_the_authors_code(cases, name, parts, per_level, case):
    inputs, expected = (cases(name)[case][key] for key in ("inputs", "expected"))
    keys = [f"{model}_{part}" for model in ("teacher", "student") for part in parts]
    given = {key: tensors(inputs[key], per_level) for key in keys}
    loss = getattr(losses, name.removeprefix("mma_"))(*given.values())
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-9)
    for key, value in given.items():
        found = value if per_level else [value]
        if key.startswith("teacher"):
            assert all(x.grad is None for x in found)
        else:
            wanted = tensors(expected[f"grad_{key}"], per_level)
            for x, grad in zip(found, wanted if per_level else [wanted], strict=True):
                torch.testing.assert_close(x.grad, grad, atol=1e-9, rtol=0)


@pytest.mark.parametrize("case", range(2))  # The third has old labels, which MMA's data never has.
def test_unbiased_cross_entropy_matches_the_authors_code(cases, case):
    inputs, expected = (
        cases("mma_unbiased_cross_entropy")[case][key] for key in ("inputs", "expected")
    )
    logits = tensors(inputs["student_logits"], False)
    loss = losses.unbiased_cross_entropy(
        logits, torch.tensor(inputs["labels"]), inputs["num_old"]
    ).mean()
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-9)
    torch.testing.assert_close(
        logits.grad, tensors(expected["grad_student_logits"], False), atol=1e-9, rtol=0
    )


def padded(images):
    """Stack tensors of different shapes, with NaN wherever there is padding."""
    shape = [max(sizes) for sizes in zip(*(x.shape for x in images), strict=True)]
    stack = torch.full((len(images), *shape), torch.nan)
    for row, x in zip(stack, images, strict=True):
        row[tuple(map(slice, x.shape))] = x
    return stack.requires_grad_()


def test_padded_features_give_the_mean_over_images():
    torch.manual_seed(0)
    shapes = [(3, 4, 6), (3, 5, 2)]
    teacher, student = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    alone = [
        losses.feature_distillation([t[None]], [s[None]])
        for t, s in zip(teacher, student, strict=True)
    ]
    batch = padded(student)
    loss = losses.feature_distillation([padded(teacher)], [batch], [~batch[:, 0].isnan()])
    torch.testing.assert_close(loss, sum(alone) / 2)
    loss.backward()
    assert batch.grad.isfinite().all()
    assert not batch.grad[batch.isnan()].any()


def test_padded_anchors_give_the_mean_over_images():
    torch.manual_seed(0)
    images = [[torch.randn(n, *tail) for tail in [(), (4,), (), (4,)]] for n in (7, 12)]
    alone = [losses.rpn_distillation(*([x[None]] for x in image)) for image in images]
    batch = [padded(list(parts)) for parts in zip(*images, strict=True)]
    loss = losses.rpn_distillation(*([x] for x in batch), [~batch[0].isnan()])
    torch.testing.assert_close(loss, sum(alone) / 2)


def test_padded_regions_give_the_mean_over_images():
    torch.manual_seed(0)
    images = [[torch.randn(n, width) for width in (3, 8, 5, 16)] for n in (2, 9)]
    batch = [padded(list(parts)) for parts in zip(*images, strict=True)]
    loss = losses.roi_distillation(*batch, ~batch[0][..., 0].isnan())
    torch.testing.assert_close(loss, sum(losses.roi_distillation(*image) for image in images) / 2)


def test_no_regions_give_no_loss():
    assert losses.roi_distillation(*(torch.zeros(0, n) for n in (3, 8, 4, 12))) == 0


def test_half_precision_inputs_are_compared_in_fp32():
    teacher, student = torch.randn(2, 1, 4, 8, 8).bfloat16()
    loss = losses.feature_distillation([teacher], [student])
    assert loss == losses.feature_distillation([teacher.float()], [student.float()])
