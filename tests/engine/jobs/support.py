from safetensors.torch import load_file

from engine.jobs.service import Visitor
from tests import reference
from tests.support import assert_near, settings_with, until

ADA, BEN = Visitor.of("ada"), Visitor.of("ben")


def ended(service, job):
    return until(lambda: (status := service.store.status(job.id)).ending and status)


def assert_merged(service, job, tensors):
    status = ended(service, job)
    assert status.state == "done", status.ending.message
    [path] = service.paths.results(status).values()
    assert_near(load_file(path)["w"], reference.blend_tensor(tensors, settings_with()))
