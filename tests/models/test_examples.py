"""The ResNet-50 and BERT examples against transformers. The first run downloads about 200 MB."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from support.examples import load_example

from tgd import Tensor, jit


@torch.inference_mode()
def test_bert_embeds_sentences_as_transformers_does(cluster):
    example = load_example("bert")
    batch = transformers.AutoTokenizer.from_pretrained(example.MODEL)(
        example.SENTENCES, padding=True, return_tensors="pt"
    )
    hidden = transformers.AutoModel.from_pretrained(example.MODEL)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1))
    vectors = jit(example.Bert(), precompute=True)(*map(Tensor, example.tokenize(example.SENTENCES))).numpy()
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@torch.inference_mode()
def test_resnet_classifies_as_transformers_does(cluster):
    example, photo = load_example("resnet"), Image.fromarray(load_sample_images().images[1])
    pixels = transformers.AutoImageProcessor.from_pretrained(example.MODEL)(photo, return_tensors="pt").pixel_values
    np.testing.assert_allclose(example.preprocess(photo), pixels[0], atol=1e-6)
    expected = transformers.AutoModelForImageClassification.from_pretrained(example.MODEL)(pixels).logits
    np.testing.assert_allclose(jit(example.ResNet50(), precompute=True)(Tensor(pixels)).numpy(), expected, atol=1e-4)


@pytest.mark.slow
def test_they_run_as_scripts():
    def output(name, *args):
        return subprocess.check_output([sys.executable, load_example(name).__file__, *args], text=True).splitlines()

    photo = load_sample_images().filenames[0]
    [best] = transformers.pipeline("image-classification", load_example("resnet").MODEL)(photo, top_k=1)
    assert output("resnet", photo)[1].split(maxsplit=1) == [f"{best['score']:.1%}", best["label"]]
    likenesses = [float(line.split()[0]) for line in output("bert")]
    assert likenesses[0] == 1 and likenesses == sorted(likenesses, reverse=True)
