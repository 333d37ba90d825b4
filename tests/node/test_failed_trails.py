"""The trail of a damaged file can be found by the identifiers that precede the damage."""

import json

import pytest
from pynetdicom import _config

from tests.audit.conftest import cli, real_cli  # noqa: F401 (fixtures)
from tests.support.dicom_factories import make_radiograph, save_dataset
from tests.support.node_harness import open_sender_association, wait_until

IMAGE = make_radiograph(PatientID="P123", PatientName="Test^Damaged", AccessionNumber="ACC123")


def write_truncated_file(directory, byte_count):
    """Write IMAGE up to `byte_count` bytes after the start of its Pixel Data element."""
    content = (path := save_dataset(IMAGE, directory / "image.dcm")).read_bytes()
    path.write_bytes(content[: content.index(b"\xe0\x7f\x10\0") + byte_count])
    return path


def assert_trail_is_found(cli):  # noqa: F811
    for option in (("--patient", "P123"), ("--patient", "test damaged"), ("--accession", "ACC123")):
        assert json.loads(cli("audit", "list", *option, "--json").out)["status"] == "failed"


@pytest.mark.parametrize("byte_count", [-1, 100], ids=["header", "pixels"])
@pytest.mark.parametrize("is_directory", [False, True])
def test_failed_ask_is_found(cli, tmp_path, byte_count, is_directory):  # noqa: F811
    path = write_truncated_file(tmp_path / "study", byte_count)
    assert cli("ask", path.parent if is_directory else path, "Is there effusion?").status == 1
    assert_trail_is_found(cli)


def test_failed_job_is_found(new_site, cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # Sends the file's bytes without parsing them.
    site = new_site()
    site.listen()
    with open_sender_association(site.port, [IMAGE]) as association:
        assert association.send_c_store(write_truncated_file(tmp_path, 100)).Status == 0
    wait_until(site.list_trails)
    assert_trail_is_found(cli)
