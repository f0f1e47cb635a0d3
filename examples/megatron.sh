#!/bin/bash
# Llama 3 8B in Megatron-LM, on one node. Piper reads this file and never runs it.
export CUDA_DEVICE_MAX_CONNECTIONS=1

TP=4

torchrun --nproc-per-node 8 pretrain_gpt.py \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 \
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 \
    --vocab-size 128256 --seq-length 8192 --max-position-embeddings 8192 \
    --position-embedding-type rope --normalization RMSNorm --swiglu \
    --disable-bias-linear --untie-embeddings-and-output-weights \
    --attention-dropout 0 --hidden-dropout 0 --bf16 \
    --tensor-model-parallel-size $TP \
    --sequence-parallel \
    --use-distributed-optimizer \
    --micro-batch-size 1 \
    --global-batch-size 32 \
    --train-iters 10000 --lr 3e-4 --data-path "$DATA"
