from pathlib import Path

import pytest

from cotbox_clinic.errors import InvalidInputError, NotFoundError
from cotbox_clinic.reports import artifacts
from tests.reports.factories import make_report
from tests.support import dicom_factories


def test_staged_report_is_hidden_until_published_or_read(tmp_path):
    staged = artifacts.stage_report(make_report(dicom_factories.make_radiograph()), tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    assert artifacts.read_report(staged).SOPInstanceUID == staged.sop_instance_uid
    assert list(tmp_path.iterdir()) == [artifacts.publish_report(staged)]


def test_read_report_rejects_changed_or_missing_file(tmp_path):
    staged = artifacts.stage_report(make_report(dicom_factories.make_radiograph()), tmp_path)
    path = artifacts.publish_report(staged)
    path.write_bytes(path.read_bytes().replace(b"yes ", b"no  "))
    with pytest.raises(InvalidInputError, match="has changed"):
        artifacts.read_report(staged)
    path.unlink()
    with pytest.raises(NotFoundError, match="no longer there"):
        artifacts.read_report(staged)


def test_list_report_files_returns_only_that_reports_files(tmp_path):
    def stage_with_uid(uid):
        dataset = make_report(dicom_factories.make_radiograph())
        dataset.SOPInstanceUID = uid
        return artifacts.stage_report(dataset, tmp_path)

    artifacts.publish_report(stage_with_uid("2.25.123"))
    other_paths = set(tmp_path.iterdir())
    report_file = stage_with_uid("2.25.12")
    artifacts.stage_companion(make_report(dicom_factories.make_radiograph()), report_file)
    artifacts.publish_report(artifacts.stage_companion(make_report(dicom_factories.make_radiograph()), report_file))
    assert set(artifacts.list_report_files(Path(report_file.path))) == set(tmp_path.iterdir()) - other_paths
    artifacts.publish_report(report_file)
    assert len(artifacts.list_report_files(Path(report_file.path))) == 3
