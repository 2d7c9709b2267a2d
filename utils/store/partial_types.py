"""Fast msgspec structs that decode only the named fields of a schema model.

Skipping the rest of each line, and pydantic's validation, is what makes a long history quick to read. The types,
defaults, methods and properties all come from the model, so a reader declares nothing but the names that it needs.
"""

import operator
from functools import cache, reduce
from types import FunctionType, UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

from veribench.core.schema import BaseSchema, Milliseconds

import msgspec

ModelT = TypeVar("ModelT", bound=BaseSchema)


def partial_type(model: type[ModelT], *fields: str) -> type[ModelT]:
    """Return a msgspec struct with the named fields of the model, in that order.

    A nested model is decoded whole, unless its fields are named with a dot, as in `rounds.wall_s`. The struct is typed
    as the model so that it can be passed in its place. It runs none of the model's validators, and reading a field
    that was not named raises AttributeError.
    """
    return cast(type[ModelT], _make_struct(model, fields))


@cache
def _make_struct(model: type[BaseSchema], paths: tuple[str, ...]) -> Any:
    nested_paths: dict[str, tuple[str, ...]] = {}
    for path in paths or model.model_fields:
        name, _, rest = path.partition(".")
        nested_paths.setdefault(name, ())
        if rest:
            nested_paths[name] += (rest,)
    fields = [_struct_field(model, name, nested) for name, nested in nested_paths.items()]
    return msgspec.defstruct(model.__name__, fields, namespace=_public_methods(model), gc=False, kw_only=True)


def _struct_field(model: type[BaseSchema], name: str, nested_paths: tuple[str, ...]) -> Any:
    """Return the field's name, type and any default, as `msgspec.defstruct` takes them."""
    field = model.model_fields[name]
    field_type = _struct_type(field.annotation, nested_paths)
    if field.is_required():
        return name, field_type
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseSchema):
        default = msgspec.field(default_factory=_make_struct(type(default), nested_paths))
    return name, field_type, default


def _struct_type(annotation: Any, paths: tuple[str, ...]) -> Any:
    """Return the annotation with a struct in place of each model in it."""
    if annotation == Milliseconds:
        return Annotated[float, msgspec.Meta(ge=0)]
    if isinstance(annotation, type) and issubclass(annotation, BaseSchema):
        return _make_struct(annotation, paths)
    origin = get_origin(annotation)
    if origin is Annotated:
        return _struct_type(get_args(annotation)[0], paths)
    if origin not in (Union, UnionType, list, dict):
        return annotation
    arguments = tuple(_struct_type(argument, paths) for argument in get_args(annotation))
    return origin[arguments] if origin in (list, dict) else reduce(operator.or_, arguments)


def _public_methods(model: type[BaseSchema]) -> dict[str, Any]:
    """Return the methods and properties that the schema defines for the model, without pydantic's."""
    return {
        name: member
        for parent in reversed(model.__mro__[: model.__mro__.index(BaseSchema)])
        for name, member in vars(parent).items()
        if isinstance(member, property | FunctionType) and not name.startswith(("_", "model_"))
    }
