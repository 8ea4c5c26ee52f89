//! The same transcoders, as each library stores them.

use std::{fs, path::Path};

use residuum::{
    Activations, Model, SiteKind,
    analysis::sae::{Sae, Transcoders},
    text::read_vectors,
};
use serde_json::{Value, json};

use crate::{
    TOKENS,
    common::{Spec, assert_mentions, distance, numbers, read_json, refusal},
    dictionary::{Dictionary, FEATURES, Layer},
    dot, graph_of, weights, whole,
};

const HOOKS: [&str; 2] = ["mlp.hook_in", "hook_mlp_out"];

fn model() -> Model {
    Spec { layers: 2, ..Spec::tiny("gemma2") }.model()
}

/// Writes a folder for each layer, under the name that `name` gives it.
fn write_folders(
    dictionary: &Dictionary,
    name: fn(usize) -> String,
    write: impl Fn(&Path, usize, &Layer),
) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (number, layer) in dictionary.layers.iter().enumerate() {
        let folder = root.path().join(name(number));
        fs::create_dir_all(&folder).unwrap();
        write(&folder, number, layer);
    }
    root
}

fn write_saelens(folder: &Path, number: usize, layer: &Layer, settings: &Value) {
    let mut config = json!({
        "apply_b_dec_to_input": false, "normalize_activations": "none",
        "metadata": {
            "sae_lens_version": "6.57.0",
            "hook_name": format!("blocks.{number}.mlp.hook_in"),
            "hook_name_out": format!("blocks.{number}.hook_mlp_out"),
        },
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(folder.join("cfg.json"), config.to_string()).unwrap();
    let mut tensors = (layer.biases("b_enc", "b_dec"))
        .matrix("W_enc", &layer.encoder.transposed())
        .matrix("W_dec", &layer.decoders[0])
        .matrix("W_skip", layer.skip.as_ref().unwrap());
    if config["k"].is_null() {
        tensors = tensors.tensor("threshold", &[FEATURES], &layer.thresholds);
    }
    tensors.write(folder.join("sae_weights.safetensors")).unwrap();
}

fn write_gemma_scope_2(path: &Path, number: usize, layer: &Layer, crosses_layers: bool) {
    let tensors = (layer.biases("b_enc", "b_dec"))
        .matrix("w_enc", &layer.encoder.transposed())
        .tensor("threshold", &[FEATURES], &layer.thresholds);
    let tensors = match &layer.skip {
        Some(skip) => tensors.matrix("affine_skip_connection", &skip.transposed()),
        None => tensors,
    };
    let tensors = match crosses_layers {
        true => layer.stacked_decoders(tensors, "w_dec", number),
        false => tensors.matrix("w_dec", &layer.decoders[0]),
    };
    tensors.write(path).unwrap();
}

#[track_caller]
fn assert_same_graph(model: &Model, name: &Path, dictionary: &Dictionary) {
    let (_folder, expected) = dictionary.load(model);
    assert!(Transcoders::are_at(name).unwrap());
    let found = Transcoders::load(name, model, |_, _, _| ()).unwrap();
    let [found, expected] = [found, expected].map(|set| graph_of(model, Some(&set), &whole()));
    assert_eq!(found.nodes(), expected.nodes());
    assert_eq!(weights(&found), weights(&expected));
}

#[test]
fn saelens_and_gemma_scope_2_give_the_graph_of_circuit_tracers_files() {
    let model = model();
    let dictionary = Dictionary::random(&model, HOOKS, true, false);
    let settings = json!({"architecture": "jumprelu_skip_transcoder"});
    let root = write_folders(
        &dictionary,
        |layer| format!("any {}", 9 - layer),
        |folder, number, layer| {
            write_saelens(folder, number, layer, &settings);
        },
    );
    assert_same_graph(&model, root.path(), &dictionary);

    let root = write_folders(
        &dictionary,
        |layer| format!("layer_{layer}_width_16k"),
        |folder, number, layer| {
            write_gemma_scope_2(&folder.join("params.safetensors"), number, layer, false);
            let input = format!("model.layers.{number}.pre_feedforward_layernorm.output");
            fs::write(folder.join("config.json"), json!({"hf_hook_point_in": input}).to_string())
                .unwrap();
        },
    );
    assert_same_graph(&model, root.path(), &dictionary);
    assert_same_graph(&model, &root.path().join("layer_{layer}_width_16k"), &dictionary);
}

#[test]
fn a_config_may_list_the_files_of_a_cross_layer_transcoder_of_gemma_scope_2() {
    let model = model();
    let dictionary = Dictionary::random(&model, HOOKS, false, true);
    let root = write_folders(
        &dictionary,
        |_| "clt".into(),
        |folder, number, layer| {
            write_gemma_scope_2(&folder.join(format!("{number}.safetensors")), number, layer, true);
        },
    );
    let list = "model_name: \"any\"\r\ntranscoders:\r\n  - clt/0.safetensors\r\n  - \"clt/1.safetensors\"\r\n";
    fs::write(root.path().join("config.yaml"), format!("\u{feff}{}{list}", dictionary.config()))
        .unwrap();
    assert_same_graph(&model, root.path(), &dictionary);
}

#[test]
fn the_first_gemma_scope_reads_inside_the_norm_and_has_the_features_of_saelens() {
    let fixtures = Path::new("tests/fixtures/gemma-scope");
    let rows = read_vectors(fixtures.join("input.json")).unwrap();
    let model = Spec { d_model: rows.width(), layers: 2, ..Spec::tiny("gemma2") }.model();
    let root = tempfile::tempdir().unwrap();
    let set = root.path().join("gemma-scope-2b-pt-transcoders");
    let add = |name: &str| {
        fs::create_dir_all(set.join(name)).unwrap();
        fs::copy(fixtures.join("params.npz"), set.join(name).join("params.npz")).unwrap();
    };
    add("layer_1/width_16k/average_l0_76");
    let transcoders = Transcoders::load(&set, &model, |_, _, _| ()).unwrap();
    let transcoder = transcoders.layer(1).unwrap();
    assert_eq!(
        [transcoder.input(), transcoder.output()],
        [SiteKind::MlpUnit.at(1), SiteKind::MlpOut.at(1)]
    );
    let features = [Vec::new(), transcoder.encode(&rows).unwrap()];
    let rebuilt = transcoders.reconstruct(1, &rows, &features).unwrap();
    let expected = &read_json(fixtures.join("expected.json"))["cases"][0]["reconstruction"];
    assert!(distance(rebuilt.as_slice(), &numbers(expected)) < 1e-5);

    // The layer without a transcoder is all error.
    let graph = graph_of(&model, Some(&transcoders), &whole());
    assert!(graph.nodes()[graph.find("error_0_3").unwrap()].influence > 0.0);
    add("layer_1/width_16k/average_l0_9");
    assert_mentions(&refusal(Transcoders::load(&set, &model, |_, _, _| ())), &["layer 1 has two"]);
}

/// The output of a TopK skip transcoder that chooses its features by `value · lengths[feature]`.
fn top_3(layer: &Layer, row: &[f32], shift: &[f32], lengths: &[f64]) -> Vec<f64> {
    let value = |feature: usize| {
        let encoder = &layer.encoder[feature];
        dot(encoder, row) - dot(encoder, shift) + f64::from(layer.encoder_bias[feature])
    };
    let mut features: Vec<_> = (0..FEATURES).collect();
    features.sort_by(|&a, &b| (value(b) * lengths[b]).total_cmp(&(value(a) * lengths[a])));
    let output = |column: usize| {
        let terms = features[..3]
            .iter()
            .map(|&any| value(any).max(0.0) * f64::from(layer.decoders[0][any][column]));
        terms.sum::<f64>()
            + f64::from(layer.decoder_bias[column])
            + dot(&layer.skip.as_ref().unwrap()[column], row)
    };
    (0..row.len()).map(output).collect()
}

#[test]
fn top_k_transcoders_follow_their_libraries_formulas() {
    let model = model();
    let dictionary = Dictionary::random(&model, HOOKS, true, false);
    let layer = &dictionary.layers[1];
    let rows: Activations =
        model.trace(&TOKENS).unwrap().activations(SiteKind::MlpNormed.at(1)).unwrap().clone();
    let check = |folder: &Path, output: SiteKind, shift: &[f32], lengths: &[f64]| {
        let transcoders = Transcoders::load(folder, &model, |_, _, _| ()).unwrap();
        assert_eq!(transcoders.output(), output);
        let features = [Vec::new(), transcoders.require(1).unwrap().encode(&rows).unwrap()];
        let expected: Vec<f64> =
            rows.rows().flat_map(|row| top_3(layer, row, shift, lengths)).collect();
        assert!(
            distance(transcoders.reconstruct(1, &rows, &features).unwrap().as_slice(), &expected)
                < 1e-4
        );
    };
    let zeros = vec![0.0; rows.width()];

    let root = write_folders(
        &dictionary,
        |layer| format!("layers.{layer}.mlp"),
        |folder, _, layer| {
            (layer.biases("encoder.bias", "b_dec").matrix("encoder.weight", &layer.encoder))
                .matrix("W_dec", &layer.decoders[0])
                .matrix("W_skip", layer.skip.as_ref().unwrap())
                .write(folder.join("sae.safetensors"))
                .unwrap();
            fs::write(
                folder.join("cfg.json"),
                r#"{"k": 3, "transcode": true, "skip_connection": true}"#,
            )
            .unwrap();
        },
    );
    // sparsify hooks the MLP's module, which in Gemma 2 lies before a norm.
    check(root.path(), SiteKind::MlpRaw, &zeros, &[1.0; FEATURES]);
    let early = root.path().join("layers.1.mlp");
    fs::write(early.join("cfg.json"), r#"{"k": 3, "expansion_factor": 4}"#).unwrap();
    fs::write(root.path().join("config.json"), r#"{"transcode": true}"#).unwrap();
    check(&early, SiteKind::MlpRaw, &layer.decoder_bias, &[1.0; FEATURES]);

    let settings = json!({"architecture": "topk_skip_transcoder", "k": 3, "rescale_acts_by_decoder_norm": true});
    let root = tempfile::tempdir().unwrap();
    write_saelens(root.path(), 1, layer, &settings);
    let lengths: Vec<_> = layer.decoders[0].iter().map(|row| dot(row, row).sqrt()).collect();
    check(root.path(), SiteKind::MlpOut, &zeros, &lengths);
    assert_mentions(&refusal(Sae::load(root.path(), None)), &["this is a transcoder"]);
}

#[test]
fn a_set_that_does_not_fit_is_refused_with_the_cause() {
    let model = model();
    let dictionary = Dictionary::random(&model, HOOKS, false, false);
    let (folder, transcoders) = dictionary.load(&model);
    let refused = |model: &Model| refusal(Transcoders::load(folder.path(), model, |_, _, _| ()));
    let other = |layers, d_model| Spec { layers, d_model, ..Spec::tiny("gemma2") }.model();
    let width = model.dims().d_model;
    assert_mentions(&refused(&other(1, width)), &["not for a model of 1 layers"]);
    assert_mentions(&refused(&other(3, width)), &["layer_2.safetensors"]);
    assert_mentions(&refused(&other(2, 7)), &["layer_0.safetensors", "this model's has 7"]);
    assert_mentions(&refusal(transcoders.check_fit(&other(2, 7))), &["this model's has 7"]);
    drop(transcoders);

    let path = folder.path().join("layer_1.safetensors");
    let layer = &dictionary.layers[1];
    let tensors = layer.biases("b_enc", "b_dec").matrix("W_enc", &layer.encoder);
    tensors.clone().matrix("W_dec", &layer.decoders[0].transposed()).write(&path).unwrap();
    assert_mentions(&refused(&model), &["layer_1.safetensors", "`W_dec` has shape"]);
    tensors.matrix("log_thresholds", &layer.encoder).write(&path).unwrap();
    assert_mentions(&refused(&model), &["`log_thresholds` has no place"]);

    for (config, cause) in [
        (
            dictionary.config().replace("transcoder_set", "crosscoder"),
            "`model_kind` is \"crosscoder\"",
        ),
        (
            dictionary.config().replace("mlp.hook_in", "attn.hook_z"),
            "`feature_input_hook` is \"attn.hook_z\"",
        ),
        ("model_kind: transcoder_set\n".into(), "feature_input_hook"),
    ] {
        fs::write(folder.path().join("config.yaml"), config).unwrap();
        assert_mentions(&refused(&model), &["config.yaml", cause]);
    }
    let config = folder.path().join("config.yaml");
    assert_mentions(
        &refusal(Transcoders::load(config, &model, |_, _, _| ())),
        &["give the folder"],
    );
    assert_mentions(
        &refusal(Transcoders::load("org/name/folder", &model, |_, _, _| ())),
        &["org/name:folder"],
    );
    let autoencoder = "tests/reference/sae/topk";
    assert!(!Transcoders::are_at(autoencoder).unwrap());
    assert_mentions(
        &refusal(Transcoders::load(autoencoder, &model, |_, _, _| ())),
        &["an autoencoder"],
    );
    assert_mentions(
        &refusal(Transcoders::load("tasks", &model, |_, _, _| ())),
        &["config.yaml", "{layer}"],
    );
}
