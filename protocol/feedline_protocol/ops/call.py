"""The op that runs a user's function."""

from typing import ClassVar, Literal

from feedline_protocol.code import CodeArgument, as_function
from feedline_protocol.ops.base import BaseOp, FieldLike, Form, RecipeLike
from feedline_protocol.spec import Name

CallInput = Literal["auto", "numpy", "pillow", "tensor"]


class Call(BaseOp, frozen=True, tag="call"):
    """Run `function`, a callable or "module:name", on each sample in the server's workers.

    `input` is what the function gets an image as. With "auto", a torchvision transform gets a
    Pillow image, any other PyTorch module a tensor, and other functions a NumPy array.
    `annotations` says whether the function also transforms the masks and boxes of the image.
    If the function returns a dict, `output` is the key of the value to keep.
    """

    takes = (Form.STORED, Form.PIXELS, Form.TENSOR, Form.ERASED, Form.VALUES)
    _raw_converters: ClassVar = {"function": as_function}

    function: CodeArgument
    input: CallInput = "auto"
    annotations: bool = True
    output: Name | None = None

    def form_after(self, form: Form) -> Form:
        return Form.VALUES if form is Form.STORED else form

    def check_place(self, field: FieldLike, recipe: RecipeLike) -> None:
        needs = (op.field_needed() for other in recipe.fields for op in other.ops)
        if not self.annotations or field.name not in [need[0] for need in needs if need]:
            return
        form = Form.STORED
        for op in field.ops:
            if op is self and form not in (Form.PIXELS, Form.TENSOR):
                self.refuse(
                    "annotations",
                    f"must be False here, since other fields cannot follow {form.value}",
                )
            form = op.form_after(form)
