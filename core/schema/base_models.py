"""The base classes of everything that is validated, sent between processes or stored."""

from typing import Any, Self

from veribench.core.common.notices import Notice, WarningKind

from pydantic import BaseModel, ConfigDict, Field, model_validator


class BaseSchema(BaseModel):
    """A record that ignores unknown fields, so that a later version can add fields without changing the format."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    def to_json(self) -> str:
        """Return the record as JSON text, without the fields that are None."""
        return self.model_dump_json(exclude_none=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as a dict of JSON values, without the fields that are None."""
        return self.model_dump(mode="json", exclude_none=True)


class StrictSchema(BaseSchema):
    """A record that people write by hand, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


class CellRecord(BaseSchema):
    """A record that belongs to one cell, and holds that cell's id."""

    id: str
    ordinal: int | None = None  # 2 and up, for a cell whose id would otherwise equal an earlier cell's

    @model_validator(mode="after")
    def _upgrade_ordinal(self) -> Self:
        """Take a missing ordinal from the `#N` at the end of the id."""
        if self.ordinal is None:
            _, separator, number = self.id.rpartition("#")
            if separator and number.isdecimal() and int(number):
                self.ordinal = int(number)
        return self


class WithWarnings(BaseSchema):
    """A record that holds warnings, each with its kind."""

    warnings: list[str] = Field(default_factory=list)
    warning_kinds: dict[str, str] = Field(default_factory=dict)  # the kind of each text in `warnings`

    @model_validator(mode="after")
    def _upgrade_warnings(self) -> Self:
        """Give every warning a kind. Early files lack them, and so does plain text that a user's script appends."""
        for text in self.warnings:
            self.warning_kinds[text] = self.kind_of(text)
        return self

    def kind_of(self, warning: str) -> str:
        """Return the kind that is stored for the warning, or else its text up to the first colon."""
        return self.warning_kinds.get(warning) or warning.partition(":")[0]

    def warn(self, warning: Notice) -> None:
        """Add a warning together with its kind."""
        self.warnings.append(str(warning))
        self.warning_kinds[str(warning)] = warning.kind

    def warning_text(self, kind: WarningKind) -> str | None:
        """Return the text of the first warning of that kind without its label, or None if there is none."""
        return next((kind.without_label(text) for text in self.warnings if self.kind_of(text) == kind), None)
