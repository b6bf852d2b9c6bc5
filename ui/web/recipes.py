"""Recipes in the HTTP API."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.errors import StudioError, explain_invalid
from engine.files.source import Location
from engine.jobs.service import Service, Visitor
from engine.operations.configuration import LoadedRecipe
from ui.recipes import RunRequest, request_for


def spelled_out(
    service: Service, visitor: Visitor, operation: str, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The job that `run` stands for, which is then checked as if the visitor had typed it."""
    if operation != "run":
        return operation, options

    def exists(reference: Location) -> bool:
        try:
            place = service.locate(visitor, reference)
            return not isinstance(place, Path) or place.exists()
        except (StudioError, OSError):
            return False

    try:
        run = RunRequest.model_validate(options)
    except ValidationError as error:
        raise StudioError(f"Check the options: {explain_invalid(error)}.") from error
    recipe = LoadedRecipe.model_validate(service.ask_about(visitor, "recipe", run.recipe))
    return recipe.operation, request_for(run, recipe, exists).serialised()
