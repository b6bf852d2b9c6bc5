"""The app's settings, from CONSENSUS_* variables."""

from pathlib import Path

import platformdirs
from pydantic_settings import BaseSettings, SettingsConfigDict


class Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CONSENSUS_", env_ignore_empty=True)

    data_dir: Path = platformdirs.user_data_path("consensus-studio")
