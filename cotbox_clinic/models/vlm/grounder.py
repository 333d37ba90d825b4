"""A vision-language model as the episode's grounder. Constrained decoding lets it generate only a valid box."""

import re
from collections.abc import Sequence
from functools import cached_property

from PIL.Image import Image
from torch import Tensor

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.models.cache import LruCache, compute_pixel_key
from cotbox_clinic.models.vlm.backbone import VlmBackbone
from cotbox_clinic.models.vlm.box_format import BoxCodec
from cotbox_clinic.models.vlm.decoding import DecodingSession, DecodingStrategy
from cotbox_clinic.ttt.protocols import BOX_PROMPT_TOKENS

PADDED_BOX_TOKENS = 32
_MAX_TOKENS = 256


class LanguageGrounder:
    def __init__(self, backbone: VlmBackbone) -> None:
        self.backbone = backbone
        self.instruction = backbone.tokenize_instruction(backbone.manifest.prompts.box, BOX_PROMPT_TOKENS)
        self.sessions: LruCache[LanguageGroundingSession] = LruCache(capacity=4)

    def create_soft_prompt(self) -> Tensor:
        return self.backbone.create_soft_prompt(BOX_PROMPT_TOKENS)

    def create_session(self, view: Image, question: str) -> "LanguageGroundingSession":
        def build_session() -> LanguageGroundingSession:
            grammar = self.create_grammar(view)
            return LanguageGroundingSession(DecodingSession(view, self.instruction, question, grammar), grammar)

        return self.sessions.get_or_compute((compute_pixel_key(view), question), build_session)

    def create_grammar(self, view: Image) -> "BoxGrammar":
        codec = BoxCodec(self.backbone.manifest.box, view.size, self.backbone.get_prefix(view).input_size)
        return BoxGrammar(self.backbone, codec, self.pieces)

    @cached_property
    def pieces(self) -> dict[int, str]:
        """The text of each token that can occur in a box, decoded after an anchor to keep its leading space."""
        tokenizer = self.backbone.tokenizer
        anchor = self.backbone.tokenize_text("a")
        vocabulary = sorted(tokenizer.get_vocab().items())
        numbers = {
            token: tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False).removeprefix("a")
            for piece, token in vocabulary
            if re.fullmatch(r"[▁Ġ ]?[0-9]{0,4}|[,.]", piece)
        }
        # A model ends its box with a token such as "]," or "]}". Without those, a stray digit could beat a lone "]".
        return numbers | {token: "]" for piece, token in vocabulary if piece.startswith("]")}


class BoxGrammar(DecodingStrategy):
    """Emits the format's opening, then the most probable token that allows a valid box, until the closing bracket."""

    def __init__(self, backbone: VlmBackbone, codec: BoxCodec, pieces: dict[int, str]) -> None:
        super().__init__(backbone)
        self.codec = codec
        self.draft = backbone.tokenize_text(codec.box_format.opening)
        self._pieces = pieces
        self._allowed: dict[str, list[int]] = {}

    def select_token(self, reply: Sequence[int], scores: Tensor) -> int:
        if len(reply) < len(self.draft):
            return self.draft[len(reply)]
        prefix = self._decode_numbers(reply)
        if prefix not in self._allowed:
            self._allowed[prefix] = [
                token for token, piece in self._pieces.items() if piece and self.codec.can_complete(prefix + piece)
            ]
        return self._allowed[prefix][int(scores[self._allowed[prefix]].argmax())]

    def is_complete(self, reply: Sequence[int]) -> bool:
        return self._decode_numbers(reply).endswith("]")

    def decode_box(self, reply: Sequence[int]) -> NormalizedBox | None:
        return self.codec.parse_box(self._decode_numbers(reply))

    def encode_box(self, box: NormalizedBox) -> list[int]:
        reply, rest = list(self.draft), self.codec.format_box(box).removesuffix("]")
        while rest:
            _, token = max((len(piece), token) for token, piece in self._pieces.items() if rest.startswith(piece))
            reply.append(token)
            rest = rest.removeprefix(self._pieces[token])
        return reply + self.backbone.tokenize_text("]" + self.codec.box_format.closing)

    def _decode_numbers(self, reply: Sequence[int]) -> str:
        return "".join(self._pieces[token] for token in reply[len(self.draft) :])


class LanguageGroundingSession:
    def __init__(self, decoding: DecodingSession, grammar: BoxGrammar) -> None:
        self._decoding = decoding
        self._grammar = grammar

    def predict_box(self, prompt: Tensor) -> NormalizedBox | None:
        return self._grammar.decode_box(self._decoding.decode_greedy(prompt, _MAX_TOKENS)[0])

    def compute_loss(self, box: NormalizedBox, prompt: Tensor) -> Tensor:
        return (
            -self._decoding.compute_log_probabilities(self._grammar.encode_box(box), prompt).sum() / PADDED_BOX_TOKENS
        )
