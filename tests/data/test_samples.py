import numpy as np
import pytest

from launcher.data.corpora import prepare_corpora
from launcher.data.corpus import prepare_corpus
from launcher.data.samples import Samples
from launcher.data.summary import describe_data
from launcher.errors import Refusal, RunFailure


def test_an_epoch_predicts_each_training_token_once_and_no_held_out_one(data_at, megatron_file):
    data = data_at(megatron_file([range(1000)], "uint16"), seq_len=8, validation_share=0.1)
    samples = Samples(prepare_corpus(data, 1000), data, seed=5, vocab_size=1000)
    assert (samples.train_sequences, samples.validation_sequences) == (112, 12)
    train, held_out = samples.train(range(112, 224)), samples.validation(range(12))
    assert sorted(train.labels.flat) == list(range(1, 897))
    assert sorted(held_out.inputs.flat) == list(range(900, 996))
    for batch in (train, held_out):
        assert batch.inputs.dtype == np.int64
        assert np.array_equal(batch.labels, batch.inputs + 1)
        assert (np.diff(batch.inputs) == 1).all()


def test_the_seed_changes_the_training_order_but_not_validation(data_at):
    data = data_at(None, seq_len=32, validation_share=0.01)
    one, other = (Samples(prepare_corpus(data, 320), data, seed, 320) for seed in (0, 1))
    assert not np.array_equal(one.train(range(4)).inputs, other.train(range(4)).inputs)
    assert np.array_equal(one.validation(range(4)).inputs, other.validation(range(4)).inputs)


def test_a_file_that_changed_after_the_launch_ends_the_run(data_at, megatron_file):
    data = data_at(megatron_file([[1, 2, 3, 4, 5]], "uint16"))
    corpus = prepare_corpus(data, 320)
    megatron_file([[1, 2, 320, 4, 5]], "uint16")
    with pytest.raises(RunFailure, match="token 2 has id 320"):
        Samples(corpus, data, 0, 320).train([0])
    megatron_file([range(9)], "uint16")
    with pytest.raises(RunFailure, match="has 9 tokens, but had 5"):
        Samples(corpus, data, 0, 320)


def test_the_summary_gives_size_epochs_and_the_first_sample(tmp_path, data_at):
    (tmp_path / "a.txt").write_text("ab\x1b\n" * 25)
    data = data_at(tmp_path / "a.txt", validation_share=0.2)
    assert describe_data(prepare_corpora(data, 320), data, 0, 320, budget_tokens=200) == [
        f"Data: 101 tokens in 1 document from {data.path}, tokenizer bytes",
        "Held out: the last 20 tokens, 4 sequences",
        "Budget: 200 tokens, 2.50 epochs of 20 sequences of 4 tokens",
        r"Sample: 'ab\x1b\n'",
    ]


def test_a_share_too_small_for_one_sequence_is_said_and_one_too_large_is_refused(data_at, megatron_file):
    prefix = megatron_file([range(100)], "uint16")
    data = data_at(prefix, validation_share=0.01)
    assert "less than one sequence" in describe_data(prepare_corpora(data, 320), data, 0, 320, 200)[1]
    with pytest.raises(Refusal, match=r"lower data\.validation_share"):
        prepare_corpus(data_at(prefix, validation_share=0.99), 320)
