"""Querying an archive and retrieving studies into the spool: C-FIND with C-GET or C-MOVE, or QIDO-RS and WADO-RS."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pynetdicom import build_context, build_role, evt
from pynetdicom.dsutils import encode
from pynetdicom.presentation import PresentationContext

from cotbox_clinic.config import Address, Node, Peer
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.ingest.identifiers import CANNOT_UNDERSTAND, StoreRejectedError, get_encoding_flags
from cotbox_clinic.node.ingest.retrievals import track_retrieval
from cotbox_clinic.node.ingest.spool import IngestSession, Spool
from cotbox_clinic.node.network.association import TRANSFER_SYNTAXES
from cotbox_clinic.node.network.clients import open_association, open_web_client

STUDY_ROOT_FIND, STUDY_ROOT_MOVE, STUDY_ROOT_GET = (uid.UID(f"1.2.840.10008.5.1.4.1.2.2.{n}") for n in (1, 2, 3))
PENDING_STATUSES = (0xFF00, 0xFF01)
SUBOPERATIONS_FAILED_OR_WARNED = 0xB000
MAX_CONTEXTS = 128
# Proposed if the archive does not return SOP Classes in Study.
DEFAULT_SOP_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.BreastTomosynthesisImageStorage,
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.MRImageStorage,
    uid.EnhancedMRImageStorage,
    uid.UltrasoundImageStorage,
    uid.UltrasoundMultiFrameImageStorage,
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
    uid.NuclearMedicineImageStorage,
    uid.PositronEmissionTomographyImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.KeyObjectSelectionDocumentStorage,
    uid.BasicTextSRStorage,
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
    uid.XRayRadiationDoseSRStorage,
    uid.EncapsulatedPDFStorage,
)
UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
# Lossless syntaxes come first, because an archive that transcodes selects the first that it supports.
OTHER_SYNTAXES = tuple(
    dict.fromkeys(
        each
        for each in (uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.RLELossless, *TRANSFER_SYNTAXES)
        if each not in (*UNCOMPRESSED_SYNTAXES, *uid.MPEGTransferSyntaxes)
    )
)


@dataclass(frozen=True)
class StudyMatch:
    study_uid: str
    sop_classes: tuple[str, ...]


def query_studies(node: Node, peer: Peer, keyword: str, value: str) -> list[StudyMatch]:
    """Return the studies whose `keyword` (AccessionNumber or StudyInstanceUID) equals `value`."""
    if peer.url:
        with open_web_client(node, peer) as client:
            matches = [Dataset.from_json(each) for each in client.search_for_studies(search_filters={keyword: value})]
    else:
        query = _build_identifier("")
        query.SpecificCharacterSet = "" if value.isascii() else "ISO_IR 192"
        query.AccessionNumber = query.SOPClassesInStudy = ""
        setattr(query, keyword, value)
        with open_association(node, peer, [build_context(STUDY_ROOT_FIND)]) as association:
            *responses, (final_status, _) = association.send_c_find(query, STUDY_ROOT_FIND)
        _check_final_status(final_status, "C-FIND", node)
        matches = [match for _, match in responses if match]
    # An archive may ignore the key or treat it as a wildcard, and return other patients' studies.
    exact_matches = (match for match in matches if str(match.get(keyword, "")).strip().casefold() == value.casefold())
    return list(
        {
            match.StudyInstanceUID: StudyMatch(match.StudyInstanceUID, _get_sop_classes(match))
            for match in exact_matches
        }.values()
    )


def retrieve_study(spool: Spool, peer: Peer, study: StudyMatch, user_name: str) -> int:
    """Return the number of instances retrieved for `user_name`. Raises ClinicError if the study is incomplete."""
    with track_retrieval(spool.engine, spool.process, study.study_uid):
        return _request_instances(spool, peer, study, user_name)


def _request_instances(spool: Spool, peer: Peer, study: StudyMatch, user_name: str) -> int:
    node = spool.config.node
    if peer.address and peer.retrieve == "move":
        with open_association(node, peer, [build_context(STUDY_ROOT_MOVE)]) as association:
            association.dimse_timeout = node.idle_seconds  # An archive need not report progress.
            return _count_completed_suboperations(
                association.send_c_move(_build_identifier(study.study_uid), node.ae_title, STUDY_ROOT_MOVE),
                "C-MOVE",
                node,
            )
    host = Address.from_string(peer.address).host if peer.address else urlsplit(peer.url or "").hostname
    with closing(IngestSession(spool, Requester(via="fetch", who=user_name, address=host or ""))) as session:
        try:
            return (
                _retrieve_with_c_get(node, peer, study, session)
                if peer.address
                else _retrieve_with_wado(node, peer, study, session)
            )
        except StoreRejectedError as error:
            raise ClinicError(f"an instance could not be stored: {error}") from None


def _retrieve_with_c_get(node: Node, peer: Peer, study: StudyMatch, session: IngestSession) -> int:
    store_errors = []

    def handle_store(event: evt.Event) -> int:
        uids = event.file_meta.MediaStorageSOPClassUID, event.file_meta.MediaStorageSOPInstanceUID
        try:
            session.store_instance(
                *uids, uid.UID(event.context.transfer_syntax), [event.encoded_dataset(include_meta=False)]
            )
        except StoreRejectedError as error:
            store_errors.append(error)
            return error.status
        return 0

    sop_classes = (study.sop_classes or DEFAULT_SOP_CLASSES)[: (MAX_CONTEXTS - 1) // 2]
    roles = [build_role(each, scp_role=True) for each in sop_classes]
    with open_association(
        node, peer, [build_context(STUDY_ROOT_GET), *build_storage_contexts(sop_classes)], roles, handle_store
    ) as association:
        if all(context.abstract_syntax != STUDY_ROOT_GET for context in association.accepted_contexts):
            raise ClinicError('the peer does not support C-GET; set retrieve = "move" for this peer')
        association.dimse_timeout = node.idle_seconds
        responses = list(association.send_c_get(_build_identifier(study.study_uid), STUDY_ROOT_GET))
    if store_errors:
        raise store_errors[0]
    return _count_completed_suboperations(responses, "C-GET", node)


def build_storage_contexts(sop_classes: Sequence[str]) -> Iterator[PresentationContext]:
    """An archive accepts one transfer syntax per context, so use separate contexts as far as MAX_CONTEXTS allows."""
    separate_count = min((MAX_CONTEXTS - 1) // len(sop_classes) - 2, len(OTHER_SYNTAXES) - 1)
    for sop_class in sop_classes:
        for syntaxes in (
            UNCOMPRESSED_SYNTAXES,
            *([syntax] for syntax in OTHER_SYNTAXES[:separate_count]),
            OTHER_SYNTAXES[separate_count:],
        ):
            yield build_context(sop_class, list(syntaxes))


def _retrieve_with_wado(node: Node, peer: Peer, study: StudyMatch, session: IngestSession) -> int:
    instance_count = 0
    statuses: list[int] = []
    with open_web_client(node, peer, lambda response: statuses.append(response.status_code)) as client:
        for dataset in client.iter_study(study.study_uid, media_types=(("application/dicom", "*"),)):
            syntax = dataset.file_meta.TransferSyntaxUID
            if (
                data := encode(dataset, *get_encoding_flags(syntax), syntax == uid.DeflatedExplicitVRLittleEndian)
            ) is None:
                raise StoreRejectedError(CANNOT_UNDERSTAND, "the data set cannot be read")
            session.store_instance(str(dataset.get("SOPClassUID")), str(dataset.get("SOPInstanceUID")), syntax, [data])
            instance_count += 1
    if statuses[-1] != HTTPStatus.OK:
        raise ClinicError(
            f"the peer sent {instance_count} object(s) with HTTP status {statuses[-1]}, so the study is incomplete"
        )
    return instance_count


def _build_identifier(study_uid: str) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel, identifier.StudyInstanceUID = "STUDY", study_uid
    return identifier


def _get_sop_classes(match: Dataset) -> tuple[str, ...]:
    sop_classes = match.get("SOPClassesInStudy") or ""
    return tuple(dict.fromkeys(filter(None, sop_classes if isinstance(sop_classes, MultiValue) else [sop_classes])))


def _count_completed_suboperations(
    responses: Iterable[tuple[Dataset, Dataset | None]], service: str, node: Node
) -> int:
    statuses = [status for status, _ in responses]
    sent_count = max(
        (status.get("NumberOfCompletedSuboperations") or 0) + (status.get("NumberOfWarningSuboperations") or 0)
        for status in statuses
    )
    if failed_count := statuses[-1].get("NumberOfFailedSuboperations"):
        remedy = 'try retrieve = "move"' if service == "C-GET" else "check that `listen` runs and allows this peer"
        raise ClinicError(f"the peer sent {sent_count} object(s) and failed to send {failed_count}; {remedy}")
    final_status = statuses[-1]
    _check_final_status(final_status, service, node)
    # The counts are optional in a final response (PS3.4 C.4.2.1), and only they can show that no instance failed.
    has_only_warnings = failed_count == 0 and final_status.get("NumberOfWarningSuboperations")
    is_partial = final_status.Status == SUBOPERATIONS_FAILED_OR_WARNED and not has_only_warnings
    if is_partial:
        raise ClinicError(
            f"the peer sent {sent_count} object(s) with {service} status 0xB000, so the study is incomplete"
        )
    return sent_count


def _check_final_status(final_status: Dataset, service: str, node: Node) -> None:
    status = final_status.get("Status")
    if status is None or status in PENDING_STATUSES:
        raise ClinicError(f"no final {service} response; check that the peer allows the AE title {node.ae_title}")
    if status not in (0, SUBOPERATIONS_FAILED_OR_WARNED):
        hint = f"; the peer must know the host and port of the AE title {node.ae_title}" if service == "C-MOVE" else ""
        raise ClinicError(f"{service} failed with status 0x{status:04X}{hint}")
