"""What all ops of the dialect share: fields that are declared, read and written as Python values."""

import functools
import inspect
from typing import TYPE_CHECKING, Any, get_origin

from torch_mlir import ir
from torch_mlir.dialects import ext

from qpipe_dialect.attributes import Attribute, Qpipe, QuantizationAttr, T, WindowAttr, to_attribute, write
from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization, Window

if TYPE_CHECKING:
    Operand = ir.Value
    Result = ir.Value
else:
    Operand, Result = ext.Operand[Any], ext.Result[Any]

_CONSTRAINTS: dict[object, type] = {
    int: ir.IntegerAttr,
    float: ir.FloatAttr,
    str: ir.StringAttr,
    tuple: ir.ArrayAttr,
    Quantization: QuantizationAttr,
    Window: WindowAttr,
}


class OptionalAttribute(Attribute[T]):
    """IRDL has no optional attributes, so this is a plain one, which `check` verifies. Its default is not stored."""

    def __set__(self, op: ir.OpView, value: T) -> None:
        write(op, self.name, None if value is self.default else value)


class Op(ext.Operation, dialect=Qpipe, traits=[ext.Pure]):
    """An op's annotations are its operands, attributes and results, and its constructor's arguments in that order.

    The constructor takes a type for each result. Fields with a default go by keyword. A class without a name only
    declares, for the type checker, the fields that its subclasses have.
    """

    def __init__(self, *fields: object, **named: object) -> None:
        raise TypeError(f"{type(self).__name__} is not an op")

    def __init_subclass__(cls, *, name: str | None = None) -> None:
        declared, attributes = {}, {}
        for field, kind in inspect.get_annotations(cls).items() if name else ():
            default = vars(cls).get(field)
            declared[field] = _CONSTRAINTS.get(get_origin(kind) or kind, kind)
            if declared[field] is not kind:
                attributes[field] = Attribute(default, field)
                if default is not None:
                    setattr(cls, field, ext.attribute(default_factory=functools.partial(to_attribute, default)))
        cls.__annotations__ = declared
        super().__init_subclass__(name=name)
        if name:
            for field, attribute in attributes.items():
                setattr(cls, field, attribute)
            cls._take_python_values(set(attributes))

    @classmethod
    def _take_python_values(cls, attributes: set[str]) -> None:
        build, positional = cls.__init__, list(cls.__annotations__)
        optional = {field for field, _ in inspect.getmembers(cls, lambda member: isinstance(member, OptionalAttribute))}

        @functools.wraps(build)
        def __init__(self: Op, *fields: object, **named: object) -> None:
            given = dict(zip(positional[: len(fields)], fields, strict=True), **named)
            later = {field: given.pop(field) for field in optional & given.keys()}
            build(self, **{key: to_attribute(each) if key in attributes else each for key, each in given.items()})
            for field, value in later.items():
                setattr(self, field, value)

        cls.__init__ = __init__  # type: ignore[method-assign]

    def check(self) -> None:
        """Raises `Error` with the first rule that the op breaks."""
        raise NotImplementedError

    def verify_invariants(self) -> bool:
        try:
            self.check()
        except Error as error:
            rule = str(error)
        except (AttributeError, LookupError, TypeError, ValueError):  # IRDL lets any content into an array attribute
            rule = "an attribute has the wrong form"
        else:
            return True
        self.location.emit_error(f"'{self.OPERATION_NAME}' op: {rule}")
        return False
