"""Stock SmolVLM-256M with its real weights, as both answerer and grounder."""

from cotbox_clinic.domain.inference import EpisodeSettings, ModelSettings
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.adapter import find_adapter
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.models.self_test import create_phantom
from tests.models.episodes import assert_matches_reference
from tests.support.prerequisites import skip_or_fail


def test_real_model_episode_matches_reference(tmp_path):
    try:
        weights = find_adapter("smolvlm").checkpoint.download_files()
    except ClinicError as error:
        skip_or_fail(str(error))
    # The reference episode runs the vision tower twenty times, so the tile is small.
    (tmp_path / "adapter.toml").write_text(f"family = 'smolvlm'\nweights = '{weights}'\ntile = 256")
    predictor = load_predictor(ModelSettings(name=str(tmp_path), device="cpu", precision="float32"))
    model = predictor.answerer.backbone.model
    before = [weight.sum().item() for weight in model.parameters()]

    settings = EpisodeSettings(epochs=2, box_learning_rate=20, answer_learning_rate=1, max_answer_tokens=8)
    episode = assert_matches_reference(
        predictor, create_phantom(), settings.model_copy(update={"teacher_momentum": 0.5}), "What is this?"
    )

    assert episode.epochs[0].box != episode.epochs[1].box
    assert episode.box_prompt.any()
    assert episode.student.any()
    assert [weight.sum().item() for weight in model.parameters()] == before
