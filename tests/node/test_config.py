"""The config file and its rules."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotbox_clinic.config import Address, load_config
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.ingest.routing import compile_routes
from tests.support.dicom_factories import make_ct_slice, make_item, make_radiograph


@pytest.fixture
def load_config_text(tmp_path):
    def write_and_load(text, encoding="utf-8", **flags):
        (tmp_path / "site.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "site.toml", **flags)

    return write_and_load


def test_flags_override_the_environment_which_overrides_the_file(load_config_text, monkeypatch):
    monkeypatch.setenv("COTBOX_NODE__PORT", "2")
    monkeypatch.setenv("COTBOX_NODE__AE_TITLE", "ENV")
    node = load_config_text(
        '[node]\nport = 1\nae_title = "FILE"\nkeep_days = 3', node={"ae_title": "FLAG", "port": None}
    ).node
    assert (node.ae_title, node.port, node.keep_days) == ("FLAG", 2, 3)


def test_config_accepts_bom_and_resolves_paths_from_its_directory(load_config_text, tmp_path):
    config = load_config_text('spool_dir = "images"\r\n[node]\r\nquestions = "Größe?"\r\n', "utf-8-sig")
    assert (config.spool_dir, config.node.questions) == (tmp_path / "images", ("Größe?",))
    with pytest.raises(ClinicError, match="Save it as UTF-8"):
        load_config_text("[node]", "utf-16")


RULE = '[[rules]]\nname = "r"\nquestions = "q?"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[node]\nquiet_second = 3", "node: unknown key quiet_second (did you mean quiet_seconds?)"),
        ("[nodes]", "did you mean node?"),
        ('[node]\r\nhost =\u00a0"secret"', "(at line 2, column 7). The character there is NO-BREAK SPACE"),
        ("database_url = \u201csecret\u201d", "The character there is LEFT DOUBLE QUOTATION MARK"),
        ("```toml\n[node]\n```", "Remove the Markdown code fence"),
        ("[node", "is not valid TOML"),
        ("[node]\nport =\n", "is not valid TOML: Invalid value (at line 2, column 7)"),
        ('[model]\nnmae = "x"', "model.nmae: unknown key"),
        ("[node]\nport = 70000", "node.port"),
        ("[node]\nhost = 127.0.0.1", "line 2"),
        ('[node]\nallow = "192.0.2.5"', "is not AE@CIDR"),
        ('[node]\nsend_to = "pasc"\n[peers.pacs]\nfolder = "x"', "'pasc' is neither AE@HOST:PORT nor a peer (pacs)"),
        ('[node]\nallow = "A@192.0.2.5, B@192.0.2.6"', "is not AE@CIDR"),
        ('[node]\nsend_to = "A@a:104,B@b:104"', "is not AE@HOST:PORT"),
        ("[peers.pacs]", "exactly one of address, url and folder"),
        ('[peers.pacs]\nurl = "https://user:secret@example.org"', "peers.pacs.url"),
        ('[peers.a]\nfolder = "x"\nhold_for_review = true\nalso_send = "key_image"', "unverified answer"),
        (RULE + 'match = { Modalty = "CT" }', "Did you mean Modality?"),
        (RULE + "max_study_age_days = -1", "max_study_age_days"),
        ('[review]\ntrusted_proxies = "proxy.example.org"', "is not an IP address or network"),
        (RULE + 'window = "lungs"', "is not a window"),
    ],
)
def test_invalid_config_gives_a_one_line_error(load_config_text, text, message):
    with pytest.raises(ClinicError, match=re.escape(message)) as raised:
        compile_routes(load_config_text(text))
    assert "\n" not in str(raised.value) and "secret" not in str(raised.value)


def test_trusted_proxies_are_normalized_to_cidr_notation(load_config_text):
    assert load_config_text("").review.trusted_proxies == ()
    assert load_config_text('[review]\ntrusted_proxies = "::1"').review.trusted_proxies == ("::1/128",)
    assert load_config_text('[review]\ntrusted_proxies = [" 192.0.2.9/24"]').review.trusted_proxies == ("192.0.2.0/24",)


@given(st.ip_addresses(), st.integers(1, 65535))
def test_address_parses_ipv4_and_ipv6(host, port):
    host_text = f"[{host}]" if host.version == 6 else host
    assert Address.from_string(f"MY PACS@{host_text}:{port}") == ("MY PACS", str(host), port)


@pytest.mark.parametrize(
    ("condition", "header", "matches"),
    [
        ('match = { modality = ["mr", "ct"] }', make_ct_slice(), True),
        ('match = { Modality = "C" }', make_ct_slice(), False),
        ('match = { body_part = "chest" }', make_radiograph(BodyPartExamined=None, StudyDescription="Thorax pa"), True),
        ('match = { StudyDescription = ["*chest*", "!*biopsy*"] }', make_item(StudyDescription="CT Chest [C+]"), True),
        ('match = { StudyDescription = ["*chest*", "!*biopsy*"] }', make_item(StudyDescription="Chest biopsy"), False),
        ('match = { StudyDescription = "*[C+]" }', make_item(StudyDescription="Chest C"), False),
        ('match = { StudyDescription = "!*biopsy*" }', make_item(), True),
        ('match = { ImageType = "AXIAL", "(0028,0010)" = 64 }', make_ct_slice(), True),
        ('sender = "CT?"', make_item(), True),
        ('sender = "MR*"', make_item(), False),
    ],
)
def test_rule_matches_attributes_and_sender(load_config_text, condition, header, matches):
    (route,) = compile_routes(load_config_text(RULE + condition))
    assert route.matches_header(header, "CT1") == matches


def test_default_rule_matches_only_chest_radiographs_unless_questions_are_set(load_config_text):
    headers = make_radiograph(), make_radiograph(BodyPartExamined="KNEE"), make_ct_slice(BodyPartExamined="CHEST")
    for text, expected in (("", [True, False, False]), ('[node]\nquestions = "q?"', [True, True, True])):
        (route,) = compile_routes(load_config_text(text))
        assert [route.matches_header(header, "ANY") for header in headers] == expected
