"""Where the app runs and what it allows, from CONSENSUS_* variables."""

from pathlib import Path
from typing import Any, Self

import platformdirs
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from engine.errors import StudioError

LOOPBACK = ("127.0.0.1", "localhost")

_PREFIX = "CONSENSUS_"
_SHARED_LIMITS = {"max_upload_gb": 25, "max_jobs": 5, "max_minutes": 60, "keep_hours": 24}


class Deployment(BaseSettings):
    """The limits here are those of a private deployment. `load` tightens them for a shared one."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    host: str = LOOPBACK[0]
    port: int | None = Field(None, ge=1, le=65535)
    logins: SecretStr | None = None
    data_dir: Path = platformdirs.user_data_path("consensus-studio")
    models_dir: Path | None = None
    redis_url: SecretStr | None = None
    cpu_workers: int = Field(2, ge=0, le=64)
    gpu_workers: int = Field(1, ge=0, le=1)
    lease_s: float = Field(30, ge=2)
    max_upload_gb: float = Field(200, gt=0)
    max_jobs: int = Field(100, ge=1)  # unfinished, of one visitor
    max_queue: int = Field(200, ge=1)  # unfinished, of all
    max_minutes: float = Field(24 * 60, gt=0)
    keep_hours: float | None = Field(None, gt=0)
    zero_gpu_s: int = Field(300, ge=1)
    # The Hub sets these two in a Space.
    space_id: str | None = Field(None, validation_alias="SPACE_ID")
    zero_gpu: bool = Field(False, validation_alias="SPACES_ZERO_GPU")

    @field_validator("data_dir", "models_dir")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @classmethod
    def load(cls, **given: Any) -> Self:
        try:
            found = cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            name, cause = _PREFIX + str(fault["loc"][0]).upper(), fault["msg"]
            raise StudioError(f"{name}: {cause}. See `consensus docs deployment`.") from None
        if not all(name and password for name, password in found.accounts):
            raise StudioError(f"{_PREFIX}LOGINS: give name:password, with commas between several.")
        if found.models_dir and not found.models_dir.is_dir():
            raise StudioError(f"{found.models_dir}: is no folder. Correct {_PREFIX}MODELS_DIR.")
        defaults: dict[str, object] = dict(_SHARED_LIMITS) if found.shared else {}
        if found.space_id:
            defaults |= {"host": "0.0.0.0", "port": 7860}
        unset = {name: v for name, v in defaults.items() if name not in found.model_fields_set}
        return found.model_copy(update=unset)

    @property
    def shared(self) -> bool:
        """Whether a visitor may be someone other than this machine's user."""
        return bool(self.space_id or self.logins) or self.host not in LOOPBACK

    @property
    def accounts(self) -> list[tuple[str, str]]:
        """The name and password of each login."""
        entries = self.logins.get_secret_value().split(",") if self.logins else []
        return [entry.strip().partition(":")[::2] for entry in entries]
