# Two of imagen-pytorch's UNets, an epoch each in turn, with samples of the cascade after every epoch.
#   python ../fashion_mnist/make_folder.py --out data --count 2000
#   cascade train cascade.yaml                  # in turns, on one device
#   cascade train cascade.yaml --backend ray    # both at once
store: runs/imagen
data: {path: data, channels: 1}
text: {encoder: google-t5/t5-small, max_tokens: 10, lowercase: false}
defaults:
  model:
    kind: imagen-pytorch
    options: {timesteps: 30, cond_drop_prob: 0.1, pred_objectives: v}
    unet: {dim: 16, dim_mults: [1, 2, 4], attn_heads: 2, attn_dim_head: 16, max_text_len: 10, attn_pool_text: false}
  epochs: 3
  epochs_per_job: 1
  batch_size: 32
  micro_batch_size: 16
  precision: fp16  # a CPU may only emulate it, five times slower: there, --set defaults.precision=fp32
  threads: 1
  optimizer: {lr: 2.0e-3, warmup_steps: 20}
stages:
  - name: base
    image_size: 16
    model:
      unet: {layer_attns: [false, false, true], layer_cross_attns: [false, true, true]}
  - name: sr
    image_size: 32
    model:
      unet: {layer_attns: false, layer_cross_attns: [false, false, true], memory_efficient: true}
preview:
  prompts: [a t-shirt, trousers, a dress, a sneaker, a bag, an ankle boot]
  count: 12
evaluation: {validation_examples: 64, psnr_images: 4}
