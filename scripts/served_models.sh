#!/usr/bin/env bash
# Finds out which models the hub, or its mirror, serves, given the `residuum` command. For each that
# it refuses, this prints the word that the names of that model's tests hold, and the model's id.
# Any other failure, and any failure with GPT-2 small, is an error.
set -euo pipefail
"$1" info --model openai-community/gpt2 > /dev/null
while read -r word id; do
    if ! message=$("$1" info --model "$id" 2>&1); then
        grep -qE 'answered 40[34]' <<< "$message" || { echo "$message" >&2; exit 1; }
        echo "$word $id"
    fi
done <<'END'
distilgpt2 distilbert/distilgpt2
pythia EleutherAI/pythia-70m
gpt_neo EleutherAI/gpt-neo-125m
smollm2 HuggingFaceTB/SmolLM2-135M-Instruct
END
