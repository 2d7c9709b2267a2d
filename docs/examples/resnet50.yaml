# python benchmark.py --config docs/examples/resnet50.yaml
batch_size: 1
models:
  - {model: resnet50, precision: [fp32, int8, int8_dynamic]}
  - {model: resnet50, framework: pytorch, precision: fp32, variant: [channels_last, compile, pruned]}
