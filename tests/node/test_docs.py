"""The administrator's documentation agrees with the code."""

import re

import pytest
from pynetdicom import AllStoragePresentationContexts, build_context

from cotbox_clinic import config
from cotbox_clinic.node.ingest.routing import compile_routes
from cotbox_clinic.node.network.association import _negotiate_context
from cotbox_clinic.node.network.query_retrieve import STUDY_ROOT_FIND
from tests.node import conformance
from tests.support.node_harness import ROOT


def test_conformance_statement_is_current():
    assert conformance.PAGE.read_text() == conformance.render_statement(), "run python -m tests.node.conformance"


def test_negotiation_accepts_storage_classes_and_rejects_query_classes():
    assert {_negotiate_context(context).result for context in AllStoragePresentationContexts} == {0}
    assert [_negotiate_context(build_context(each)).result for each in ("2.25.1", STUDY_ROOT_FIND)] == [0, 3]


def test_configuration_reference_lists_every_key_with_its_default():
    page = (ROOT / "docs/configuration.md").read_text()
    for table in (config.Node, config.Peer, config.Rule, config.Tls, config.Review, config.ModelSettings):
        for key, field in table.model_fields.items():
            assert f"`{key}`" in page
            if type(field.default) in (int, float, str) and field.default:
                assert re.search(rf"\| `{key}` \| `?{field.default}`? \|", page), key


@pytest.mark.parametrize("page", ["setup.md", "configuration.md"])
def test_documented_example_is_a_valid_config(page, tmp_path):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "example.toml").write_text(example)
    assert len(compile_routes(config.load_config(tmp_path / "example.toml"))) == 1
