"""The typed report. Its JSON form is what programs read."""

from pydantic import BaseModel


class Run(BaseModel):
    """`seconds` runs from planning until the disk has the result."""

    seconds: float
    retried_on_cpu: list[str] = []


class JobReport(BaseModel):
    """What a job did or, without `run`, what it would do."""

    schema_version: int = 1
    run: Run | None = None
    warnings: list[str]

    def wrote(self, what: str) -> str:
        """How a headline starts."""
        return f"Wrote {what} in {self.run.seconds:.1f} s" if self.run else f"Would write {what}"
