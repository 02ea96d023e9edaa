"""Settings that check themselves. Nothing heavy is imported here, so that a mistake is refused at once."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tern.errors import TernError

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]
Flag = Annotated[bool, Field(strict=True)]
Relevances = list[Literal["rouge_l", "spice"]]


def conf_folder() -> Path:
    """The wheel carries conf/ inside the package; a checkout has it beside."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


class Settings(BaseModel):
    """A group of settings. The files in conf/ explain each one and hold the defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def of(cls, given: Any, group: str = "") -> Self:
        """Check `given`. The first fault becomes a `TernError` that names its key."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            if isinstance(cause := fault.get("ctx", {}).get("error"), TernError):
                raise cause from None
            key = ".".join(part for part in (group, *fault["loc"]) if part and isinstance(part, str))
            if fault["type"] == "missing":
                raise TernError(f"Give {key}=... . See --help.") from None
            if fault["type"] == "extra_forbidden":
                section: Any = cls
                for name in fault["loc"][:-1]:
                    section = section.model_fields[name].annotation
                others = ", ".join(section.model_fields)
                raise TernError(f"There is no setting {key}. Beside it are {others}.") from None
            wanted = fault["msg"].removeprefix("Input ").partition(" or instance of")[0]
            raise TernError(f"{key} {wanted}; got {fault['input']!r}.") from None


class Hardware(Settings):
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    devices: Any = "auto"
    num_nodes: Count = 1

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        if self.devices != "auto" and not (type(self.devices) is int and self.devices >= 1):
            raise TernError(f"trainer.devices must be auto or a whole number of at least 1; got {self.devices!r}.")
        return self
