"""Loading reads only pinned files that are on disk, in a precision in which the model does not overflow."""

import re
import socket

import pytest
from transformers.integrations import hub_kernels

from cotbox_clinic.errors import UsageError
from cotbox_clinic.models.adapter import find_adapter
from tests.support.tiny_models import TINY_MODEL_WRITERS


@pytest.mark.parametrize("name", TINY_MODEL_WRITERS)
def test_loading_uses_neither_hub_kernels_nor_the_network(checkpoint, load, monkeypatch, name):
    checkpoint(name)
    calls = []
    # On CUDA this function downloads kernels. On a CPU it runs too, but finds none to download.
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *_, **__: calls.append("kernelize"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: calls.append(host) or [])
    load(name)
    assert calls == []


def test_gemma_in_float16_is_refused(load):
    with pytest.raises(UsageError, match=r"overflows in float16.*bfloat16"):
        load("medgemma", precision="float16")


@pytest.mark.parametrize("name", ["compact", "smolvlm"])
def test_base_model_is_pinned_to_a_commit(name):
    adapter = find_adapter(name)
    assert re.fullmatch("[0-9a-f]{40}", adapter.manifest.revision)
    assert adapter.checkpoint.get_version() == adapter.manifest.revision
