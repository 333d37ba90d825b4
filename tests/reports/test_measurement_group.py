"""Statements written as measurement groups and read back."""

from dataclasses import replace

import pytest
from pydicom import dcmread

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.reports.dicom.measurement_group import read_measurement_groups
from tests.reports.factories import MODEL, make_report, make_statement, save_report
from tests.reports.oracles import find_content_items, get_validation_errors, read_content_values, read_regions
from tests.support import dicom_factories

SOURCE = dicom_factories.make_radiograph()
SERIES_UIDS = {SOURCE.SOPInstanceUID: SOURCE.SeriesInstanceUID}
SIDE_BOXES = {"left": PixelBox(40, 30, 60, 50), "right": PixelBox(5, 30, 25, 50)}
BILATERAL = make_statement(SOURCE, "1", side="bilateral", side_boxes=SIDE_BOXES)


def read_report(dataset):
    return read_measurement_groups(find_content_items(dataset, "Measurement Group"), SERIES_UIDS)


def test_each_trail_is_read_back_as_one_statement(tmp_path):
    statements = [
        BILATERAL,
        make_statement(SOURCE, "2", side="left", comment="≥5 mm\r\nsee the prior study"),
        make_statement(SOURCE, "3", side="bilateral", box=None),
        make_statement(SOURCE, "4", answer="no", side="right"),
        make_statement(SOURCE, "5", presence=None),
        make_statement(SOURCE, "6", question="anything?", finding=None, presence="present", side="right"),
    ]
    path = save_report(make_report(SOURCE, *statements), tmp_path)
    written = dcmread(path)
    assert get_validation_errors(path) == []
    assert read_report(written) == statements
    assert read_content_values(written, "Laterality") == ["Left", "Right", "Left", "Bilateral", "Right", "Right"]
    assert read_content_values(written, "Finding") == ["Pleural effusion"] * 4 + ["Imaging Region of Interest"] * 3
    assert len({item.UID for item in find_content_items(written, "Tracking Unique Identifier")}) == 7


def test_correction_or_withdrawal_removes_the_side_boxes():
    corrected = replace(BILATERAL, box=PixelBox(1, 2, 3, 4), review="corrected")
    assert [box for _, _, box in read_regions(make_report(SOURCE, corrected))] == [(1, 2, 3, 4)]
    withdrawn = make_report(SOURCE, replace(BILATERAL, status="withdrawn", answer=None, box=None))
    assert (
        read_regions(withdrawn)
        == read_content_values(withdrawn, "Finding")
        == read_content_values(withdrawn, "Laterality")
        == []
    )


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("is there effusion?", "yes", "present"),
        ("is there effusion?", "no", "absent"),
        ("Are the lungs healthy?", "no", "present"),
        ("Which modality is this?", "X-ray", None),
    ],
)
def test_presence_is_inferred_for_a_report_without_that_item(question, answer, expected):
    written = make_report(SOURCE, make_statement(SOURCE, question=question, answer=answer, presence=None))
    (group,), (presence,) = (
        find_content_items(written, "Measurement Group"),
        find_content_items(written, "Presence of the finding"),
    )
    group.ContentSequence = [item for item in group.ContentSequence if item is not presence]
    assert read_report(written)[0].presence == expected


@pytest.mark.parametrize("revision", ["a" * 64, f"sha256:{'ab' * 32}"])
def test_equipment_holds_the_whole_revision_and_hash(tmp_path, revision):
    path = save_report(make_report(SOURCE, model=MODEL.model_copy(update={"revision": revision})), tmp_path)
    assert get_validation_errors(path) == []
    versions = dcmread(path).ContributingEquipmentSequence[0].SoftwareVersions
    assert ("".join(versions[1:-1]), versions[-1]) == (revision, MODEL.adapter_sha256)
