# An adapter for a 7B model on long rows, on a free notebook's card.
#   snugfit plan examples/qwen-coder-7b-lora.yaml --rows 1000
# To train, add data.train=your-rows.jsonl.
model: Qwen/Qwen2.5-Coder-7B-Instruct
data:
  max_length: 8192
tuning:
  rank: 16
hardware:
  gpu: t4
