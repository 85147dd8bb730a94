"""Pairing an optimizer's parameters with the stored state."""

import pytest
import torch

import reshard

GRADIENTS = {"a": 1.0, "b": 5.0}


def build(order, *, named):
    model = torch.nn.ParameterDict([(key, torch.nn.Parameter(torch.zeros(2))) for key in order])
    return model, torch.optim.SGD(model.named_parameters() if named else model.parameters(), momentum=0.9)


@pytest.mark.parametrize(
    ("stored_by", "with_model", "named"),
    [("number", True, True), ("number", True, False), ("number", False, True), ("name", False, True)],
)
def test_state_follows_its_name_when_the_parameters_are_in_another_order(stored_by, with_model, named, tmp_path):
    model, optimizer = build("ab", named=stored_by == "number")
    for key, gradient in GRADIENTS.items():
        model[key].grad = torch.full((2,), gradient)
    optimizer.step()
    if stored_by == "number":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved.pt")
    else:
        reshard.save({"model": model, "optimizer": optimizer}, tmp_path / "saved.pt")

    model, optimizer = build("ba", named=named)
    reshard.load({"optimizer": optimizer} | ({"model": model} if with_model else {}), tmp_path / "saved.pt")
    assert {key: optimizer.state[model[key]]["momentum_buffer"][0].item() for key in "ab"} == GRADIENTS
