"""Taking an input as far as users do."""

from editanything.contents import inspect_file
from engine.files.hub import HubClient
from engine.progress import unwatched
from engine.reports.render import RENDERERS, fill
from ui.operations import OPERATIONS


def inspect_fully(path):
    found = inspect_file(path)
    found.model_dump_json()
    fill("sections.html", sections=found.sections(), folded=())
    return found


def attempt(name, *inputs, output, run=False, **options):
    """Plan a job or run it, and write its report in every form."""
    operation = OPERATIONS[name]
    request = operation.request_type(inputs=inputs, output=str(output), overwrite=True, **options)
    task = operation.plan(request, HubClient(), unwatched)
    document = task.run(unwatched) if run else task.preview()
    for render in RENDERERS.values():
        b"".join(render(document))
    return task.destination.path
