"""The base classes of all that is validated, sent or stored."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """Fields that a later version adds are ignored, so a format only changes when one breaks."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Strict(Model):
    """What people write, where an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid")
