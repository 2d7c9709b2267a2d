"""Sentence embeddings on ONNX Runtime."""

from veribench.benchmarks.onnx.harness import OnnxHarness
from veribench.benchmarks.workloads.embedding import Embedding
from veribench.core.harness import build_base_parser, run_main


class SentenceEmbedding(OnnxHarness):
    use_case = "embedding"
    task_class = Embedding
    default_model = "sentence-transformers/all-MiniLM-L6-v2"


if __name__ == "__main__":
    run_main(SentenceEmbedding, build_base_parser(__doc__))
