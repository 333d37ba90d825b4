"""The phrases that the question parser knows, and their roles. They are model-written.

Phrases have the syntax that findings.toml describes.
"""

from dataclasses import dataclass
from enum import Enum, auto

from cotbox_clinic.domain.findings import FINDINGS, Finding
from cotbox_clinic.domain.spelling import SpellingCorrector
from cotbox_clinic.domain.text import SKIPPED_WORDS, Phrase, expand_phrases, split_words


class Role(Enum):
    FINDING = auto()
    ORGAN = auto()
    ATTRIBUTE = auto()
    VALUE = auto()
    QUALIFIER = auto()
    NORMAL = auto()
    ABNORMAL = auto()
    INTERROGATIVE = auto()
    CONJUNCTION = auto()
    POSITIONING = auto()
    FILLER = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Term:
    role: Role
    name: str = ""
    is_negated: bool = False
    is_sign: bool = False


ORGANS = {
    "lung": "(lung|lung field|pulmonary|pulm|hemithorax)",
    "pleura": "(pleura|pleural|pleural space|pleural cavity)",
    "heart": "(heart|cardiac silhouette|cardiac shadow)",
    "kidney": "(kidney)",
    "brain": "(brain|brian)",
    "brain stem": "(brain stem|brainstem)",
    "spinal cord": "(spinal|spine) cord",
    "small bowel": "small (bowel|intestine)",
    "colon": "(colon|large bowel|large intestine)",
    "bladder": "(urinary|) bladder",
    "esophagus": "(esophagus|oesophagus)",
    "trachea": "(trachea|windpipe)",
    "mandible": "(mandible|jaw)",
    "tooth": "(tooth|teeth)",
    "parotid": "parotid (gland|)",
    "humeral head": "(humeral|humerus) head",
    "gallbladder": "(gallbladder|gall bladder)",
    **{
        organ: organ
        for organ in (
            "liver", "spleen", "stomach", "duodenum", "rectum", "pancreas", "appendix", "uterus", "aorta", "diaphragm",
            "mediastinum", "larynx", "eye", "ear", "cerebellum", "temporal lobe", "femoral head",
        )
    },
}  # fmt: skip

# The values of each attribute of an image. The attributes' names are values of `questions.Intent`.
ATTRIBUTE_VALUES = {
    "modality": {
        "radiograph": "(radiograph|radiography|plain radiograph|plain film|x ray|plain x ray|xray|xr|cxr)",
        "ct": "(ct|cat scan|computed tomography)",
        "mr": "(mr|mri|magnetic resonance|magnetic resonance imaging)",
        "ultrasound": "(ultrasound|sonogram)",
    },
    "weighting": {
        "t1": "t1 (weighted|)",
        "t2": "t2 (weighted|)",
        "flair": "(flair|t2 flair)",
        "dwi": "(dwi|diffusion weighted)",
    },
    "plane": {"axial": "(axial|transverse|transaxial)", "coronal": "coronal", "sagittal": "(sagittal|saggital)"},
    "view": {
        "pa": "(pa|posteroanterior|postero anterior|posterior anterior)",
        "ap": "(ap|anteroposterior|antero posterior|anterior posterior)",
        "frontal": "frontal",
        "lateral": "lateral",
    },
    "body_part": {
        "head": "(head|skull)",
        "neck": "neck",
        "chest": "(chest|thorax|thoracic|cardiopulmonary)",
        "abdomen": "(abdomen|abdominal)",
        "pelvis": "(pelvis|pelvic|pelvic cavity)",
    },
    "sex": {"female": "(female|woman)", "male": "(male|man)"},
}
VALUE_ATTRIBUTES = {value: attribute for attribute, values in ATTRIBUTE_VALUES.items() for value in values}

_ATTRIBUTES = {
    "modality": (
        "(type of|kind of|) (imaging|image|) (modality|technique)",
        "(type|kind|sort) of (medical|) (image|imaging|scan|study|exam|examination)",
        "(image|imaging|scan|study) type",
    ),
    "weighting": ("(kind of|type of|) (mr|mri|) weighting", "(type|kind) of (mr|mri)"),
    "plane": ("(scanning|imaging|anatomical|) plane",),
    "view": ("(view|projection|view position)",),
    "body_part": (
        "(body|anatomical|anatomic) (part|region|area)",
        "(part|region|area) of (human|) body",
    ),
    "organ_system": ("organ system",),
    "sex": ("(sex|gender)",),
    "main_organ": ("(main|) organ",),
    "largest_organ": ("(largest|biggest) organ",),
}
_QUALIFIERS = {
    "size": "(small|large|big|tiny|trace|minimal|mild|moderate|severe|massive|significant|marked|size|larger|smaller"
    "|sizable|sizeable|obvious|gross|mildly|slightly|moderately|markedly|severely)",
    "change": "(new|old|still|now|worse|worsening|worsened|better|improved|improving|resolved|grown|increased|decreased"
    "|changed|unchanged|stable|persistent|residual|recurrent|recurrence|gone|getting worse|acute|chronic)",
    "zone": "(apical|apex|apices|basal|basilar|base|bases|upper|lower|middle|mid|lobe|zone|hilar|retrocardiac)",
    "subtype": "(tension|loculated|malignant|benign|calcified|cavitating|interstitial|aspiration|viral|diffuse"
    "|subpulmonic|parapneumonic)",
    "count": "(one|two|three|single|solitary|multiple|several|unilateral)",
}
_INTERROGATIVES = {
    "what": "(what|whats|which|list|describe|name|summarize|summarise)",
    "where": "(where|locate|localize|localise|show me|point to|point out|outline|what location|location of)",
    "how_many": "(how many|number of)",
}
_FILLERS = (
    "(this|that|these|there|here|it|its|s|i|we|you|me|he|she|his|her|my|our|their|patient|pt|person|please|pls|kindly)",
    "(do|does|did|can|could|may|might|would|was|were|be|been|being|has|have|got|able to|if|whether)",
    "(tell|say|think|ther)",
    "(of|in|on|for|with|from|to|at|by|via|within|some|either|side|sided|at all|anywhere|everything|anything)",
    "(image|picture|photo|study|scan|film|exam|examination|slice|section|imaging|case|radiographic|radiological)",
    "(show|shown|showing|see|seen|visible|visualized|visualised|present|presence|evidence|evident|apparent|sign)",
    "(contain|include|included|exist|existing|existed|demonstrate|demonstrated|reveal|depicted|pictured|imaged)",
    "(appreciate|appreciated|identify|identified|noted|detect|detected|detectable|observe|observed|found|indicate)",
    "(check|assess|assessment|evaluate|eval|evaluation|screen|query|question of|suspect|suspected|suggest|possible)",
    "(concern|concerning|suspicious|suspicion|worrisome|positive) (for|of)",
    "(finding|feature|change|appearance|) (consistent with|compatible with|suggestive of|indicative of|to suggest)",
    "(finding|feature|indication|suggestion|hint|possibility) of",
    "(finding suggest|comment on|appreciable|demonstrable|discernible|identifiable|this represent)",
    "(suffer|suffering) from",
    "(used|taken|take|scanned|acquired|obtained|located|primarily|thanks|likely|confirm)",
)
# Correctly spelled words that are close to a known word. They are never corrected.
_CONFUSABLE_WORDS = """
    hemothorax haemothorax pyothorax chylothorax fibrothorax hydropneumothorax hemopneumothorax empyema enema eczema
    pneumonitis pneumatosis pneumonic fibroma fibroid fibrous fibrositis effusive infiltrative infusion diffusion
    perfusion consolation consultation cardiomyopathy patent hearth heard hear lever livery massif nodal node noodle
    nodular herniated herniation hepatomegaly splenomegaly plunge lunge stomal infarction injection inflection
    infestation infiltrating interior posterior anterior coronary corneal mediastinitis pancreatitis appendicitis
    bright fright righted lefts resent absence parent absorb trachoma urethra ureter rectus colonic tumoral
    corona incubated breeding blending diluted deceased morality protection infectious hemorrhagic medial stranding
"""

# The parser removes these before it matches phrases.
NEGATION_WORDS = frozenset(("no", "not", "without", "absent", "absence", "excluded", "exclude"))
SIDE_WORDS = {
    **dict.fromkeys(("left", "l", "lt"), "left"),
    **dict.fromkeys(("right", "r", "rt"), "right"),
    **dict.fromkeys(("bilateral", "bilaterally", "bilat", "both"), "bilateral"),
}


def _list_finding_terms(finding: Finding) -> list[tuple[list[Phrase], Term]]:
    return [
        (finding.phrases, Term(Role.FINDING, finding.id)),
        (expand_phrases(*finding.absence_synonyms), Term(Role.FINDING, finding.id, is_negated=True)),
        (expand_phrases(*finding.signs), Term(Role.FINDING, finding.id, is_sign=True)),
        (expand_phrases(*finding.absence_signs), Term(Role.FINDING, finding.id, is_negated=True, is_sign=True)),
        (expand_phrases(*finding.exclusions), Term(Role.UNKNOWN)),
    ]


def _build_lexicon() -> dict[Phrase, Term]:
    patterns = {
        Term(Role.FILLER): _FILLERS,
        Term(Role.CONJUNCTION): ("(or|and|vs|versus|nor)",),
        Term(Role.POSITIONING): ("(portable|mobile|upright|erect|supine|standing)",),
        Term(Role.NORMAL): ("(normal|healthy|unremarkable|ok|okay|fine|wnl|nad|negative|within normal limit)",),
        Term(Role.NORMAL, "clear"): ("clear",),
        Term(Role.ABNORMAL): (
            "(abnormal|abnormality|abnormalities|unhealthy|pathology|pathologies|pathological|disease|diseased|wrong)",
            "(abnormal|) finding",
            "(diagnosis|diagnoses|impression|anomaly|anomalies|problem|something wrong|something abnormal)",
        ),
        **{Term(Role.ATTRIBUTE, name): pattern for name, pattern in _ATTRIBUTES.items()},
        **{
            Term(Role.VALUE, name): (pattern,)
            for values in ATTRIBUTE_VALUES.values()
            for name, pattern in values.items()
        },
        **{Term(Role.ORGAN, name): (pattern,) for name, pattern in ORGANS.items()},
        **{Term(Role.QUALIFIER, name): (pattern,) for name, pattern in _QUALIFIERS.items()},
        **{Term(Role.INTERROGATIVE, name): (pattern,) for name, pattern in _INTERROGATIVES.items()},
    }
    entries = [(expand_phrases(*term_patterns), term) for term, term_patterns in patterns.items()]
    entries += [entry for finding in FINDINGS.values() for entry in _list_finding_terms(finding)]
    return {phrase: term for phrases, term in entries for phrase in phrases}


LEXICON = _build_lexicon()
_MAX_PHRASE_LENGTH = max(map(len, LEXICON))
_CORRECTOR = SpellingCorrector(
    vocabulary={
        *(word for phrase in LEXICON for word in phrase),
        *SKIPPED_WORDS, *NEGATION_WORDS, *SIDE_WORDS, "rule", "ruled", "rules", "excludes",
    },
    confusable_words=set(split_words(_CONFUSABLE_WORDS)),
    filler_words={phrase[0] for phrase, term in LEXICON.items() if term.role is Role.FILLER and len(phrase) == 1},
)  # fmt: skip


def normalize_words(text: str) -> list[str]:
    """Return the words of `text`, with known words in the singular and typing errors corrected."""
    return [_CORRECTOR.correct_word(word) for word in split_words(text)]


def match_terms(words: list[str]) -> list[Term]:
    """Return the terms of `words`, taking the longest phrase at each index. An unmatched word has `Role.UNKNOWN`."""
    words = [word for word in words if word not in SKIPPED_WORDS]
    terms, index = [], 0
    while index < len(words):
        phrases = (tuple(words[index : index + length]) for length in range(_MAX_PHRASE_LENGTH, 0, -1))
        phrase = next((candidate for candidate in phrases if candidate in LEXICON), (words[index],))
        terms.append(LEXICON.get(phrase, Term(Role.UNKNOWN, words[index])))
        index += len(phrase)
    return terms


def find_named_findings(text: str) -> list[Finding]:
    """Return the findings that any text names, in order, whether or not the rest of it is understood."""
    terms = match_terms([word for word in normalize_words(text) if word not in SIDE_WORDS])
    return [
        FINDINGS[term.name] for term in terms if term.role is Role.FINDING and not (term.is_sign or term.is_negated)
    ]
