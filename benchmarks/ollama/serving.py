"""Puts a load of requests on Ollama, whose own settings decide how many it handles at once."""

from veribench.benchmarks.ollama.text_generation import OllamaGeneration
from veribench.benchmarks.serving.managed import ManagedServing
from veribench.benchmarks.serving.stream import Endpoint
from veribench.core.harness import build_base_parser, run_main


class OllamaServing(ManagedServing):
    """Measures Ollama under a load of concurrent requests."""

    framework = "ollama"
    default_model = OllamaGeneration.default_model
    uses_external_server = True

    def new_manager(self) -> OllamaGeneration:
        return OllamaGeneration(self.spec, self.args, self.prepared)

    def connect(self) -> Endpoint:
        self.client = self.manager.attach()
        self.client.json("/api/generate", {"model": self.spec.source, "stream": False})
        return Endpoint(f"{self.client.url}/v1", self.spec.source, self.client.headers)


if __name__ == "__main__":
    run_main(OllamaServing, build_base_parser(__doc__))
