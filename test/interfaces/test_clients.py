"""Libraries that use onnxruntime give the CPU provider's results with texelc's, and none of them is patched.

These tests need `pip install optimum-onnx sentence-transformers fastembed rapidocr skl2onnx`, and Hugging Face.
"""

import logging
import re

import numpy as np
import onnxruntime as ort
import pytest
from support.optimum import exported
from support.provider import CPU, NAME, assert_same

import texelc

pytestmark = pytest.mark.clients
SENTENCES = ["A cat sleeps on the warm windowsill.", "OpenCL runs on many kinds of GPU, old and new.", "Rain."]


@pytest.fixture(autouse=True)
def texelc_does_the_work(caplog):
    """Fails unless texelc took most of the nodes, and kept them."""
    texelc.provider.register()
    caplog.set_level(logging.INFO, "texelc.provider")
    yield
    records = [each for each in caplog.get_records("call") if each.name == "texelc.provider"]
    assert [each.getMessage() for each in records if each.levelno > logging.INFO] == []
    counts = [re.match(r"texelc takes (\d+) of the (\d+)", each.getMessage()) for each in records]
    taken, total = np.sum([list(map(int, each.groups())) for each in counts if each], axis=0)
    print(f"texelc took {taken} of {total} nodes")
    assert taken > total / 2


def generated(kind, folder, prompts, use_io_binding, **search):
    """Returns the tokens and the scores that each provider gives."""
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    for providers in [NAME, CPU], [CPU]:
        model = kind.from_pretrained(folder, providers=providers, use_io_binding=use_io_binding)
        result = model.generate(**inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **search)
        yield [result.sequences.numpy(), *(each.numpy() for each in result.logits)]


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_optimums_t5_with_beams(use_io_binding):
    kind = pytest.importorskip("optimum.onnxruntime").ORTModelForSeq2SeqLM
    folder = exported("google-t5/t5-small", "text2text-generation-with-past")
    prompts = [f"translate English to German: {each}" for each in SENTENCES[:2]]
    assert_same(*generated(kind, folder, prompts, use_io_binding, num_beams=3), 1e-4)


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_optimums_causal_model(use_io_binding):
    kind = pytest.importorskip("optimum.onnxruntime").ORTModelForCausalLM
    folder = exported("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past")
    assert_same(*generated(kind, folder, SENTENCES[:2], use_io_binding, do_sample=False), 1e-4)


def test_sentence_transformers():
    kind = pytest.importorskip("sentence_transformers").SentenceTransformer
    folder = str(exported("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"))
    ours, theirs = (kind(folder, backend="onnx", model_kwargs={"provider": each}) for each in (NAME, CPU))
    for batch in SENTENCES, SENTENCES[:1]:
        assert_same([ours.encode(batch)], [theirs.encode(batch)], 1e-4)


def test_fastembed():
    kind = pytest.importorskip("fastembed").TextEmbedding
    folder = str(exported("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours, theirs = (kind(name, providers=each, specific_model_path=folder) for each in ([NAME, CPU], [CPU]))
    assert_same(list(ours.embed(SENTENCES, batch_size=2)), list(theirs.embed(SENTENCES, batch_size=2)), 1e-4)


def test_rapidocr():
    """RapidOCR has a fixed list of providers, so ours is named to the sessions of its three models."""
    rapidocr, pillow = pytest.importorskip("rapidocr"), pytest.importorskip("PIL.ImageDraw")
    page = pillow.Image.new("RGB", (640, 200), "white")
    for row, line in enumerate(SENTENCES):
        pillow.Draw(page).text((20, 20 + 55 * row), line, "black", font_size=26)
    engine = rapidocr.RapidOCR()
    theirs = engine(np.asarray(page))
    for stage in engine.text_det, engine.text_cls, engine.text_rec:
        stage.session.session.set_providers([NAME, CPU])
    ours = engine(np.asarray(page))
    assert ours.txts == theirs.txts and len(ours.txts) == len(SENTENCES)
    assert_same([ours.boxes, np.array(ours.scores)], [theirs.boxes, np.array(theirs.scores)], 1e-4)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_a_scikit_learn_pipeline():
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import datasets, neural_network, pipeline, preprocessing

    x, digits = datasets.load_digits(return_X_y=True)
    x, labels = x.astype(np.float32), np.array([f"digit {each}" for each in digits])
    network = neural_network.MLPClassifier((1024, 1024), max_iter=3, random_state=0)
    model = skl2onnx.to_onnx(pipeline.make_pipeline(preprocessing.StandardScaler(), network).fit(x, labels), x[:1])
    sessions = (ort.InferenceSession(model.SerializeToString(), providers=each) for each in ([NAME, CPU], [CPU]))
    (our_labels, our_odds), (their_labels, their_odds) = (each.run(None, {"X": x[:200]}) for each in sessions)
    assert list(our_labels) == list(their_labels)
    assert_same(*([np.array([list(row.values()) for row in odds])] for odds in (our_odds, their_odds)))
