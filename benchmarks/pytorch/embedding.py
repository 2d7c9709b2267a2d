"""Sentence embeddings on PyTorch."""

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.benchmarks.workloads.embedding import Embedding
from veribench.core.harness import build_base_parser, run_main


class SentenceEmbedding(TorchHarness):
    use_case = "embedding"
    task_class = Embedding
    default_model = "sentence-transformers/all-MiniLM-L6-v2"


if __name__ == "__main__":
    run_main(SentenceEmbedding, build_base_parser(__doc__))
