//! A second model: its weights swapped in, its values patched in, and the divergence over many tokens.

use residuum::{
    At, Example, Experiment, Fast, Intervention, Keep, Logits, Metric, Model, Run, Sampling,
    SiteKind::{self, *},
    Source, Target,
    experiments::GridLayout,
    weights::Qkv,
};

use crate::common::{
    Checkpoint, Random, Spec, Tensor, all_families, assert_mentions, distance, refusal,
};

/// A copy in which the tensors that `is_changed` names have noise of some size added.
fn tuned(checkpoint: &Checkpoint, size: f32, is_changed: impl Fn(&str) -> bool) -> Model {
    let mut copy = checkpoint.clone();
    for (seed, name) in (0..).zip(checkpoint.tensors.keys()).filter(|(_, name)| is_changed(name)) {
        copy.edit(name, |values| {
            let noise = Random::new(seed).floats(values.len(), size);
            values.iter_mut().zip(noise).for_each(|(value, noise)| *value += noise);
        });
    }
    copy.load().unwrap()
}

/// Whether a tensor is a projection's weights or bias, in any family's words.
fn is_projection(name: &str) -> bool {
    let is_in_layer = name.chars().any(|letter| letter.is_ascii_digit());
    let others = ["norm", "ln", "mlp.gate.", "router", "sinks", "scalar", "conv", "A_log", "dt_"];
    is_in_layer && !others.iter().any(|part| name.contains(part))
}

fn prompts(count: usize, len: usize) -> Vec<Example> {
    let mut random = Random::new(4);
    (0..count).map(|_| Example::new(random.tokens(len, 45))).collect()
}

fn means(experiment: &Experiment, layout: &GridLayout) -> Vec<f64> {
    let cells = experiment.grid(layout).unwrap().cells;
    experiment.measure(&cells).unwrap().cells.iter().map(|cell| cell.mean).collect()
}

#[test]
fn swapping_every_matrix_gives_the_other_models_bits_in_each_family() {
    for family in all_families() {
        let checkpoint = Spec::tiny(family).checkpoint();
        let (model, other) = (checkpoint.load().unwrap(), tuned(&checkpoint, 0.05, is_projection));
        assert_eq!(model.differs_outside_matrices(&other), [""; 0], "{family}");
        let swaps = model
            .blocks()
            .iter()
            .enumerate()
            .flat_map(|(layer, block)| block.matrices().map(move |(_, kind)| kind.at(layer)));
        let swaps = Vec::from_iter(swaps.map(|site| Intervention::swap_weights(site, &other)));
        let tokens = &prompts(1, 9)[0].clean;
        let expected = other.logits(tokens).unwrap();
        assert_ne!(expected, model.logits(tokens).unwrap(), "{family}");

        let [whole, lean] = [Keep::for_resuming(), Keep::only([ResidPre.at(1)])]
            .map(|keep| model.record(Run::new(tokens), &keep).unwrap());
        let runs = [Run::new(tokens), Run::resume(&whole), Run::resume(&lean)];
        for output in model.run_all(runs.map(|run| run.with_all(swaps.clone()))).unwrap() {
            assert_eq!(output.logits().as_slice(), expected, "{family}");
        }
    }
}

#[test]
fn each_cell_has_the_loss_of_a_checkpoint_with_that_one_tensor_changed() {
    for family in ["qwen2", "gemma2", "olmo2", "qwen3_moe"] {
        let checkpoint = Spec::tiny(family).checkpoint();
        let (model, other) = (checkpoint.load().unwrap(), tuned(&checkpoint, 0.05, |_| true));
        assert_mentions(&model.differs_outside_matrices(&other).join(" "), &["embedding", "norms"]);
        let task = prompts(3, 7);
        let experiment = Experiment::new(&model, &task).other(&other).metric(Metric::Loss(At::All));
        let axes = experiment.grid(&GridLayout::weights()).unwrap().axes;
        assert_eq!(axes[1].ticks, ["q", "k", "v", "o", "gate", "up", "down"]);
        for (cell, found) in means(&experiment, &GridLayout::weights()).into_iter().enumerate() {
            let parts =
                [format!("layers.{}.", cell / 7), format!(".{}_proj", axes[1].ticks[cell % 7])];
            let mixed =
                tuned(&checkpoint, 0.05, |name| parts.iter().all(|part| name.contains(part)));
            let alone = experiment.on_model(&mixed).measure(&[]).unwrap().baseline.mean;
            assert_eq!(found, alone, "{family} {parts:?}");
        }
    }
}

#[test]
fn a_swap_at_some_positions_is_a_patch_of_the_other_models_output_there() {
    let checkpoint = Spec::tiny("gpt2").checkpoint();
    let model = checkpoint.load().unwrap();
    let other = tuned(&checkpoint, 0.05, |name| name.contains("h.1.mlp.c_proj"));
    let task = prompts(2, 8);
    let experiment = Experiment::new(&model, &task).other(&other).metric(Metric::Kl);
    let patch = Target::new(MlpOut.at(1)).at("2,5".parse().unwrap());
    let everywhere = Target::new(MlpOut.at(1)).swap_weights();
    let cells = [vec![patch.clone()], vec![patch.swap_weights()], vec![everywhere]];
    let found = experiment.measure(&cells).unwrap().cells;
    assert!(found[0] == found[1] && found[0].mean > 0.0 && found[0] != found[2]);
}

#[test]
fn the_other_models_last_stream_gives_the_divergence_between_the_two_at_each_position() {
    let checkpoint = Spec::tiny("llama").checkpoint();
    let (model, other) = (checkpoint.load().unwrap(), tuned(&checkpoint, 0.05, is_projection));
    let task = prompts(1, 8);
    let [own, theirs] = [&model, &other].map(|model| {
        let output = model.run(Run::of(&task[0]).logits(Logits::All)).unwrap();
        let log_softmax = |row: &[f32]| {
            let log_sum = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            Vec::from_iter(row.iter().map(|&logit| f64::from(logit) - log_sum))
        };
        Vec::from_iter(output.logits().rows().map(log_softmax))
    });
    let kl =
        |at: usize| own[at].iter().zip(&theirs[at]).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
    for (at, positions) in [("all", &[0, 1, 2, 3, 4, 5, 6, 7][..]), ("1,4", &[1, 4])] {
        let expected = positions.iter().copied().map(kl).sum::<f64>() / positions.len() as f64;
        let metric = Metric::KlAt(at.parse().unwrap());
        let experiment = Experiment::new(&model, &task).other(&other).metric(metric.clone());
        let found = experiment.measure(&[vec![Target::new(ResidPost.at(2))]]).unwrap();
        assert_eq!(found.baseline.mean, 0.0);
        assert!((found.cells[0].mean / expected - 1.0).abs() < 1e-4, "{found:?} for {expected}");
        let scorer = metric.scorers(&model, &task[0]).unwrap().remove(0);
        assert_eq!(other.score_all([(Run::of(&task[0]), &scorer)]).unwrap(), [found.cells[0].mean]);
    }
}

#[test]
fn a_layer_without_rotary_is_reordered_too() {
    let file = Model::load("tests/fixtures/gguf/smollm3.gguf").unwrap();
    let residuum::Dims { layers, heads, kv_heads, d_head, d_model, d_mlp, vocab, .. } =
        *file.dims();
    let spec = Spec {
        layers,
        heads,
        kv_heads,
        d_head,
        d_model,
        d_mlp,
        vocab,
        variant: false,
        ..Spec::tiny("smollm3")
    };
    let (checkpoint, site) = (spec.model(), K.at(3));
    assert!(!file.block(3).unwrap().attention().is_rotary());
    let run = Run::new(&[3]).with(Intervention::swap_weights(site, &file));
    let output = checkpoint.run(run.read(AttnNormed.at(3)).read(site)).unwrap();
    let w_k = file.block(3).unwrap().attention().projection(Qkv::Key).weights();
    let stored = file.kernels().multiply_rows(output.reads()[0].rows(), w_k, None).unwrap();
    assert_eq!(output.reads()[1][0], [0, 2, 4, 6, 1, 3, 5, 7].map(|column| stored[0][column]));
}

#[test]
fn another_rotary_base_is_named_among_the_differences() {
    let mut checkpoint = Spec::tiny("llama").checkpoint();
    let model = checkpoint.load().unwrap();
    checkpoint.config["rope_theta"] = 20_000.into();
    assert_eq!(model.differs_outside_matrices(&checkpoint.load().unwrap()), ["settings"]);
}

#[test]
fn queries_and_keys_of_a_gguf_are_put_into_the_checkpoints_order_and_back() {
    let file = Model::load("tests/fixtures/gguf/llama.gguf").unwrap();
    let (dims, attention) = (*file.dims(), file.block(0).unwrap().attention());
    let residuum::Dims { layers, heads, kv_heads, d_head, d_model, d_mlp, vocab, .. } = dims;
    let spec =
        Spec { layers, heads, kv_heads, d_head, d_model, d_mlp, vocab, ..Spec::tiny("llama") };
    // The checkpoint has the file's weights as far as the first queries and keys, as they were
    // before llama.cpp's converter put the two halves of each head side by side.
    let mut checkpoint = spec.checkpoint();
    let norm = attention.norm_before().unwrap();
    checkpoint.config["rms_norm_eps"] = norm.epsilon().into();
    checkpoint.config["attention_bias"] = true.into();
    let mut set = |name: &str, shape: &[usize], values: Vec<f32>| {
        checkpoint.tensors.insert(name.into(), Tensor::new("F32", shape.into(), values));
    };
    let embedding = file.embedding().weights().gather_outputs(0..vocab).unwrap();
    set("embed_tokens.weight", &[vocab, d_model], embedding.to_vec());
    set("layers.0.input_layernorm.weight", &[d_model], norm.gain().into());
    for (layer, block) in file.blocks().iter().enumerate() {
        set(&format!("layers.{layer}.self_attn.o_proj.bias"), &[d_model], vec![0.0; d_model]);
        for (name, input) in ["q", "k", "v"].into_iter().zip(Qkv::ALL) {
            let linear = block.attention().projection(input);
            let (count, half) = (linear.weights().output_count(), d_head / 2);
            let stored = |row| row / d_head * d_head + row % half * 2 + row % d_head / half;
            let rows = linear.weights().gather_outputs((0..count).map(stored)).unwrap();
            let bias = (0..count).map(|row| linear.bias().unwrap()[stored(row)]).collect();
            let name = format!("layers.{layer}.self_attn.{name}_proj");
            set(&format!("{name}.weight"), &[count, d_model], rows.to_vec());
            set(&format!("{name}.bias"), &[count], bias);
        }
    }
    let checkpoint = checkpoint.load().unwrap();

    let task = [Example::new([3, 1, 4, 1, 5])];
    for (model, other) in [(&checkpoint, &file), (&file, &checkpoint)] {
        let both = |kind: SiteKind| {
            [vec![Target::new(kind.at(0))], vec![Target::new(kind.at(0)).swap_weights()]]
        };
        let experiment = Experiment::new(model, &task).other(other).metric(Metric::Kl);
        let cells = experiment.measure(&[both(Q), both(K), both(V)].concat()).unwrap().cells;
        // Values are not reordered, so those that were reordered above do differ.
        let has_effect = Vec::from_iter(cells.iter().map(|cell| cell.mean != 0.0));
        assert_eq!(has_effect, [false, false, false, false, true, true]);
    }
}

#[test]
fn a_fast_sweep_of_weights_is_within_its_bound() {
    let checkpoint = Spec { layers: 8, ..Spec::tiny("llama") }.checkpoint();
    let (model, task) = (checkpoint.load().unwrap(), prompts(24, 40));
    for (size, metric) in [(0.002, Metric::KlAt(At::All)), (0.02, Metric::Loss(At::All))] {
        let other = tuned(&checkpoint, size, is_projection);
        let experiment = Experiment::new(&model, &task).other(&other).metric(metric);
        let (cells, fast) =
            (experiment.grid(&GridLayout::weights()).unwrap().cells, Fast::new().on_any_cpu());
        let [exact, rough] = [experiment.clone(), experiment.fast(&fast)]
            .map(|experiment| Vec::from_iter(experiment.measure(&cells).unwrap().effects()));
        let error = distance(&rough, &exact) / distance(&exact, &vec![0.0; exact.len()]);
        assert!(fast.report().approximated > 0 && error < 0.02, "{error} {:?}", fast.report());
    }
}

#[test]
fn what_would_use_the_wrong_weights_is_refused() {
    let [model, narrower] = [70, 60].map(|d_mlp| Spec { d_mlp, ..Spec::tiny("llama") }.model());
    let swap = |kind: SiteKind, other| Intervention::swap_weights(kind.at(1), other);
    let run = |swap| Run::new(&[1, 2]).with(swap);
    assert_mentions(&refusal(model.run(run(swap(Q, &narrower)))), &["60 neurons", "70"]);
    assert_mentions(&refusal(model.run(run(swap(Z, &model)))), &["hook_z", "weight matrix"]);
    assert_mentions(&refusal(model.run(run(swap(Q, &model).head(1)))), &["whole matrix"]);
    let with_results = run(swap(AttnOut, &model)).read(AttnResult.at(1));
    assert_mentions(&refusal(model.run(with_results)), &["hook_result", "W_O"]);
    assert_mentions(&refusal(model.record(run(swap(Q, &model)), &Keep::default())), &["recorded"]);
    let generated = model
        .generate(&[1, 2], 2, &[swap(Q, &model)], Sampling::greedy())
        .and_then(Iterator::collect::<residuum::Result<Vec<_>>>);
    assert_mentions(&refusal(generated), &["swapped weights"]);
    assert_mentions(&refusal(model.under([Target::new(Q.at(1)).swap_weights()])), &["cell"]);
    let task = prompts(1, 3);
    let alone = Experiment::new(&model, &task).source(Source::Other).metric(Metric::Kl);
    assert_mentions(&refusal(alone.sweep(Z, &At::All)), &["no other model"]);
}
