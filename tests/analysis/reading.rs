//! Attribution, the lens, path patching and estimates.

use residuum::{
    At, Experiment, Intervention, Run,
    SiteKind::*,
    Source, Target,
    analysis::{Detail, Receivers, attribute, estimate, lens, paths, perplexity, save_activations},
    top_tokens,
};

use crate::{
    assert_near,
    common::{Checkpoint, Spec, assert_mentions, refusal},
    corpus, means, models,
    plain::{Plain, copy_head},
    task,
};

#[test]
fn the_attributed_parts_sum_to_the_logit_difference_and_the_details_to_their_parts() {
    for model in models() {
        let task = task(&model, 5);
        let found = attribute(&model, &task, &[Detail::Sources(1, 3), Detail::Neurons(2)]).unwrap();
        let parts =
            [found.heads.concat(), found.mlps.clone(), vec![found.embed, found.bias]].concat();
        let exact: f64 =
            task.iter().map(|own| Plain::run(&model, &own.clean, &[]).logit_diff(own) / 5.0).sum();
        assert_near(&[found.total, parts.iter().sum()], &[exact; 2], 1e-5);
        let sums: Vec<f64> = found.details.iter().map(|parts| parts.iter().sum()).collect();
        assert_near(&sums, &[found.heads[1][3], found.mlps[2]], 1e-6);
        assert_near(&[found.weights[0].iter().sum::<f64>()], &[1.0], 1e-6);
    }
}

/// So the batches do not matter. A share of one in 16 scales without rounding.
#[test]
fn an_attribution_has_the_bits_of_its_prompts_added_in_order() {
    for model in models() {
        let parts = |task| {
            let found = attribute(&model, task, &[]).unwrap();
            [found.heads.concat(), found.mlps, vec![found.embed, found.bias, found.total]].concat()
        };
        let task = task(&model, 16);
        let shares = task.chunks(1).map(|own| parts(own).iter().map(|x| x / 16.0).collect());
        let sum = shares.reduce(|a: Vec<f64>, b| a.iter().zip(b).map(|(a, b)| a + b).collect());
        assert_eq!(Some(parts(&task)), sum);
    }
}

#[test]
fn a_model_without_layers_attributes_everything_to_its_embedding_and_bias() {
    let model = Checkpoint::tiny("gpt2-zero-layer").load().unwrap();
    let found = attribute(&model, &task(&model, 2), &[]).unwrap();
    assert_near(&[found.embed + found.bias], &[found.total], 1e-5);
    assert_eq!(lens(&model, &[1, 2], 3).unwrap().len(), 0);
    assert_mentions(
        &refusal(attribute(&model, &task(&model, 2), &[Detail::Neurons(0)])),
        &["layer"],
    );
}

#[test]
fn the_lens_is_the_model_with_its_later_layers_removed() {
    for model in models() {
        let (tokens, layers) = ([4, 8, 15, 16], model.dims().layers);
        for (layer, found) in lens(&model, &tokens, 3).unwrap().iter().enumerate() {
            let later = (layer + 1..layers).flat_map(|own| [AttnOut.at(own), MlpOut.at(own)]);
            let cut =
                model.run(Run::new(&tokens[..3]).with_all(later.map(Intervention::zero))).unwrap();
            assert_eq!(found[2].top, top_tokens(cut.logits().as_slice(), 3).unwrap());
        }
    }
}

#[test]
fn path_patching_is_that_of_the_plain_model() {
    for model in models() {
        let (task, heads) = (task(&model, 1), model.dims().heads);
        let (pair, experiment) = (&task[0], Experiment::new(&model, &task));
        let [clean, corrupt] =
            [&pair.clean, pair.corrupt.as_ref().unwrap()].map(|own| Plain::run(&model, own, &[]));
        for to in ["logits", "q:1.3,2.0", "k:2.1", "v:1.0,2.1"] {
            let receivers: Receivers = to.parse().unwrap();
            let exact = (0..model.dims().layers * heads).map(|sender| {
                let frozen = Plain::hooked(&model, &pair.clean, |site, values| {
                    if site.kind() == Z {
                        values.copy_from_slice(&clean.sites[&site]);
                    }
                    if site == Z.at(sender / heads) {
                        copy_head(&model, &corrupt.sites[&site], values, sender % heads, heads);
                    }
                });
                let Receivers::Heads(kind, ends) = &receivers else {
                    return frozen.logit_diff(pair);
                };
                let patched = Plain::hooked(&model, &pair.clean, |site, values| {
                    for &(_, head) in ends.iter().filter(|end| kind.at(end.0) == site) {
                        copy_head(
                            &model,
                            &frozen.sites[&site],
                            values,
                            head,
                            kind.heads(model.dims()).unwrap(),
                        );
                    }
                });
                patched.logit_diff(pair)
            });
            let found = paths(&experiment, &receivers, &At::All).unwrap().measurements;
            assert_near(&means(&found), &exact.collect::<Vec<_>>(), 1e-5);
            assert!(to != "logits" || found.work.queries == 0);
        }
    }
}

#[test]
fn an_estimate_is_the_slope_toward_the_sources_values() {
    for model in models() {
        let task = task(&model, 1);
        let [clean, corrupt] = [&task[0].clean, task[0].corrupt.as_ref().unwrap()]
            .map(|own| Plain::run(&model, own, &[]));
        let sites =
            [Q, K, V, Pattern, Z, AttnOut, MlpPost, MlpOut, ResidPre].map(|kind| kind.at(1));
        for (source, weight) in [(Source::Corrupt, 1.0), (Source::Zero, 0.0)] {
            let exact = sites.map(|site| {
                let pairs = clean.sites[&site].iter().zip(&corrupt.sites[&site]);
                let near: Vec<_> =
                    pairs.map(|(own, far)| own + 1e-6 * (weight * far - own)).collect();
                let [moved, base] = [&Plain::run(&model, &task[0].clean, &[(site, &near)]), &clean]
                    .map(|run| run.logit_diff(&task[0]));
                base + (moved - base) / 1e-6
            });
            let cells = sites.map(|site| vec![Target::new(site)]);
            let found =
                estimate(&Experiment::new(&model, &task).source(source), &cells, 1).unwrap();
            assert_near(&means(&found), &exact, 1e-4);
        }
    }
}

#[test]
fn projecting_out_leaves_nothing_along_the_direction() {
    let (model, site) = (Spec::tiny("llama").model(), ResidPre.at(1));
    let direction: Vec<f32> = (0..48).map(|index| index as f32 - 9.0).collect();
    let output = model
        .run(Run::new(&[1, 2, 3]).with(Intervention::project_out(site, &direction)).read(site));
    let output = output.unwrap();
    let along = |row: &[f32]| row.iter().zip(&direction).map(|(x, d)| x * d).sum::<f32>();
    assert!(
        output
            .activations(site)
            .unwrap()
            .rows()
            .all(|row| along(row).abs() < 1e-3 && row[0] != 0.0)
    );
}

#[test]
fn saved_activations_are_those_of_each_sequences_trace() {
    let (model, folder) = (Spec::tiny("qwen2").model(), tempfile::tempdir().unwrap());
    let (corpus, sites, path) =
        (corpus(&model, 70), [MlpPost.at(1), K.at(0)], folder.path().join("rows"));
    assert_eq!(save_activations(&model, &corpus, &sites, &path).unwrap(), 70 * 24);
    let bytes = std::fs::read(path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    for site in sites {
        let rows = |own: &Vec<u32>| {
            model.trace(own).unwrap().activations(site).unwrap().as_slice().to_vec()
        };
        let exact: Vec<f32> = corpus.iter().flat_map(rows).collect();
        assert!(
            file.tensor(&site.to_string()).unwrap().data() == bytemuck::cast_slice::<_, u8>(&exact)
        );
    }
    assert!(
        file.tensor("tokens").unwrap().data() == bytemuck::cast_slice::<_, u8>(&corpus.concat())
    );
}

#[test]
fn perplexity_is_the_exponential_of_the_loss() {
    let model = Spec::tiny("gpt2").model();
    let corpus = corpus(&model, 3);
    let task: Vec<_> = corpus.iter().cloned().map(residuum::Example::new).collect();
    let experiment =
        Experiment::new(&model, &task).source(Source::Zero).metric(residuum::Metric::Loss(At::All));
    let loss = experiment.measure(&[]).unwrap().baseline.mean;
    assert_near(&[perplexity(&model, &corpus).unwrap().ln()], &[loss], 1e-9);
}
