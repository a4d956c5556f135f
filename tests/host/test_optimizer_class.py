"""The optimizer node's `optimizer_class`."""

import pytest

from anima_core.interop.run_file import read_run_file

from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def flow_with(name, **inputs):
    flow = Flow()
    models, optimizer = g.ours(flow), flow.add("AnimaOptimizerSettings", **inputs)[0]
    g.trained(flow, models.model, g.cached(flow, models, name), name, optimizer=optimizer)
    return flow


@pytest.mark.parametrize(
    ("widgets", "given"),
    [({}, {}), ({"weight_decay": 0.1, "beta2": 0.95}, {"weight_decay": 0.1, "betas": (0.9, 0.95)})],
)
def test_a_named_class_trains_with_its_own_defaults_and_changed_widgets(host, folder, name, widgets, given):
    host.run(flow_with(name, optimizer_class="torch.optim.nadam", arguments="foreach=False", **widgets))
    optimizer = read_run_file(host.base / f"output/loras/{name}.run.toml", pytest.fail).settings.optimizer
    assert (optimizer.kind, optimizer.given_arguments) == ("torch.optim.NAdam", given | {"foreach": False})


def test_another_packages_class_is_refused(host, folder, name):
    assert "No other class is imported" in host.run(flow_with(name, optimizer_class="os.system"), fails=True).error
