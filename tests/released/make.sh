#!/usr/bin/env bash
# `make.sh RELEASE BINARY` writes that release's part of `files/` and `results/`. See README.md.
set -euo pipefail
release=$1
residuum=$(realpath "$2")
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export HF_HUB_OFFLINE=1

# `main.rs` lays its folder out in the same way.
cd "$work"
cp -r "$here"/../reference/tiny/* "$here"/inputs/* .
cp "$here/../fixtures/tokenizer/tokenizer.json" gpt2-relu/
mkdir files results
run() { "$residuum" "$@" --model gpt2-relu > /dev/null; }

d70bd32() {
    run discover --task task.jsonl --max-heads 3 --out files/heads.json
    run discover --task task.jsonl --max-edges 12 --out files/edges.json
    run probe --train labels.csv --test labels.csv --label kind --layer 1 --out files/probe.json
    run activations --corpus text.txt --max-tokens 20 --context 12 \
        --sites blocks.0.attn.hook_z,blocks.1.hook_resid_post --out files/activations.safetensors
    run edit --prompt 'When {}' --subject Mary --target Dan --old John --reach 4 \
        --corpus text.txt --cache cache --save files/fact.safetensors
    for model in gpt2-relu llama3-sharded mistral-window neox-parallel neox-sequential qwen2 qwen3; do
        "$residuum" edit --model $model --neuron 0.1 --scale 3 --save files/neuron-$model.safetensors > /dev/null
    done
    for share in 0 1; do
        run sweep --task task.jsonl --per-prompt --at 1,last --shard $share/2 --out files/share-$share.json
    done
    run sweep --task task.jsonl --site resid --with mean --metric loss --loss-at except:last,name \
        --shard 0/1 --out files/share-loss.json

    # The state is saved once, at step 1100 of 2000. The second run is killed as soon as it has been.
    training=(sae train --corpus text.txt --site blocks.1.hook_resid_pre -k 4 --features 16
        --steps 2000 --batch 16 --rate 0.01 --save-every 1100)
    run "${training[@]}" --out files/sae
    "$residuum" "${training[@]}" --model gpt2-relu --threads 1 --isa scalar --out half-done &
    until [[ -e half-done.partial ]]; do kill -0 $!; sleep 0.01; done
    kill -KILL $!
    mv half-done.partial files/
}

84d35b8() {
    run direction --positive task.jsonl --negative text.txt --out files/direction.json
    run sae train --corpus text.txt --transcode all -k 4 --features 16 --steps 200 --batch 16 \
        --rate 0.01 --out files/transcoders
}

"$release"
while read -r own name command; do
    # shellcheck disable=SC2086 # A command's words are split at spaces.
    [[ $own != "$release" ]] || "$residuum" $command --json > "results/$name.json"
done < "$here/commands.txt"
cp -r files results "$here/"
