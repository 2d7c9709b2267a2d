# yaml-language-server: $schema=../config.schema.json
# python benchmark.py --config docs/examples/sweep.yaml
batch_size: [1, 4]  # the default for every model below
precision: fp32

models:
  - model: resnet18
    runtime_options:
      tuned: {optimization_level: all}
      plain: {optimization_level: basic, threads: 1}
    rates:
      cameras_at_30_fps: {per_sample: 0.03333, unit: cameras}

  - model: models:Tagger  # models.py lies beside this file
    name: tagger
    kwargs: {width: 128}
    batch_size: 8
    variant: [eager, flush]
    inputs:
      tokens: {shape: "B,32", dtype: int64, range: [0, 999]}
      bias: {shape: "B,9", value: 0}

variants:
  flush: models.py:FlushDenormals
