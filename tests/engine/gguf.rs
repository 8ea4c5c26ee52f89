//! GGUF files, and the quantised types. `scripts/gguf_fixtures.py` wrote the files with llama.cpp's
//! converter and its Python package.

use std::{fs, path::PathBuf};

use residuum::{
    At, Example, Experiment, Fast, Metric, Model, Sampling, SiteKind,
    kernels::{Dtype, Epilogue, Isa, Kernels, Layout, Weights},
    reference,
    weights::Tensor,
};

use crate::common::{
    Random, Spec, assert_mentions, back_ends, distance, ids, numbers, read_json, refusal,
};

const QUANTIZED: [Dtype; 11] = {
    use Dtype::*;
    [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Mxfp4Inline]
};

fn fixture(name: &str) -> PathBuf {
    PathBuf::from("tests/fixtures/gguf").join(name)
}

/// Some blocks of random bits with small scales, and the values that llama.cpp widens them to.
fn blocks_of(dtype: Dtype) -> (Vec<u8>, Vec<f32>) {
    let file = fs::read(fixture("blocks.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&file).unwrap();
    let [blocks, values] =
        ["blocks", "values"].map(|part| file.tensor(&format!("{dtype}.{part}")).unwrap());
    (
        blocks.data().into(),
        values.data().as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
    )
}

/// So many weights, from those blocks in a random order.
fn random_blocks(dtype: Dtype, count: usize, random: &mut Random) -> (Vec<u8>, Vec<f32>) {
    let (blocks, values) = blocks_of(dtype);
    let pairs =
        Vec::from_iter(blocks.chunks(dtype.block_bytes()).zip(values.chunks(dtype.block_len())));
    let (blocks, values): (Vec<_>, Vec<_>) =
        (0..count / dtype.block_len()).map(|_| random.pick(&pairs)).unzip();
    (blocks.concat(), values.concat())
}

#[test]
fn a_product_with_each_type_has_the_bits_of_llama_cpps_widened_weights() {
    let mut random = Random::new(1);
    for dtype in QUANTIZED {
        let (bytes, values) = random_blocks(dtype, 37 * 1280, &mut random);
        for (layout, inputs, outputs) in [(Layout::OutIn, 1280, 37), (Layout::InOut, 37, 1280)] {
            let both = [
                Weights::new(&bytes, dtype, layout, inputs, outputs).unwrap(),
                Weights::of(&values, layout, inputs, outputs).unwrap(),
            ];
            let [found, expected] = both.map(|own| own.gather_outputs(0..outputs).unwrap());
            assert!(found.iter().eq(expected.iter()), "{dtype}");
            // A head's part of a matrix need not start or end with a block.
            let parts = [(256..1280, 8), (64..640, 2), (80..400, 7), (5..300, 2)];
            for (part, rows) in [1, 3, 100].map(|rows| (0..1280, rows)).into_iter().chain(parts) {
                let both = both.map(|own| match layout {
                    Layout::OutIn => own.slice_inputs(part.clone()).unwrap(),
                    Layout::InOut => own.slice_outputs(part.clone()).unwrap(),
                });
                let input = random.floats(rows * both[0].input_count(), 1.0);
                for kernels in Isa::available().into_iter().map(|isa| Kernels::new(isa).unwrap()) {
                    let [found, expected] = both.map(|weights| {
                        let mut out = vec![f32::NAN; rows * weights.output_count()];
                        kernels.matmul(&input, weights, Epilogue::default(), &mut out).unwrap();
                        out
                    });
                    assert!(found == expected, "{dtype} {layout:?} {part:?} on {}", kernels.isa());
                }
            }
        }
        assert!(Weights::new(&bytes, dtype, Layout::OutIn, 37, 1280).is_err());
    }
}

#[test]
fn every_pass_of_a_quantised_model_has_the_bits_of_the_same_weights_in_f32() {
    let spec = Spec { layers: 2, d_model: 256, d_mlp: 256, d_head: 64, ..Spec::tiny("llama") };
    let (checkpoint, mut random) = (spec.checkpoint(), Random::new(2));
    let mut types = QUANTIZED.into_iter().cycle();
    let pairs = checkpoint.tensors.iter().map(|(name, own)| {
        let (dtype, (bytes, values)) = match own.shape[..] {
            [rows, columns] => {
                let dtype = types.next().unwrap();
                (dtype, random_blocks(dtype, rows * columns, &mut random))
            }
            _ => (Dtype::F32, (own.bytes.clone(), own.values())),
        };
        let quantized = Tensor::new(dtype, own.shape.clone(), bytes).unwrap();
        ((name, quantized), (name, Tensor::of(own.shape.clone(), values).unwrap()))
    });
    let (quantized, widened): (Vec<_>, Vec<_>) = pairs.unzip();
    let task = [Example::new([5, 17, 42, 8]).corrupt([6, 18, 42, 8]).answer([8]).foil([9])];
    let [found, expected] = [quantized, widened].map(|tensors| {
        let model = Model::from_tensors(&checkpoint.config.to_string(), tensors).unwrap();
        let (tokens, embed) = (&task[0].clean, SiteKind::Embed.at(0));
        let sweep = |experiment: Experiment| {
            let sweep = experiment.sweep(SiteKind::Z, &At::All).unwrap();
            Vec::from_iter(sweep.measurements.cells.iter().map(|cell| cell.mean))
        };
        let trace = model.trace(tokens).unwrap();
        let terms = Vec::from_iter(model.terms().into_iter().map(|term| trace.term(term).unwrap()));
        let generated = model.generate(tokens, 4, &[], Sampling::greedy()).unwrap();
        format!(
            "{:?}",
            (
                model.ungrouped().logits(tokens).unwrap(),
                terms.iter().map(|term| term.as_slice()).collect::<Vec<_>>(),
                sweep(Experiment::new(&model, &task)),
                sweep(Experiment::new(&model, &task).fast(&Fast::new().on_any_cpu())),
                model.gradients(&task[0], &Metric::LogitDiff, &[], &[embed]).unwrap().tables[0]
                    .as_slice()
                    .to_vec(),
                generated.map(Result::unwrap).collect::<Vec<_>>(),
                reference::forward(&model, tokens, |_, _| ()).unwrap(),
            )
        )
    });
    assert!(found == expected && !found.contains("NaN"));
}

#[test]
fn a_converted_checkpoint_gives_the_logits_that_transformers_gives_for_the_original() {
    let expected = read_json(fixture("logits.json"));
    for (name, last) in expected["last"].as_object().unwrap() {
        let file = fixture(name);
        for model in back_ends(&Model::load(&file).unwrap()).chain([Model::read(&file).unwrap()]) {
            let error = distance(&model.logits(&ids(&expected["tokens"])).unwrap(), &numbers(last));
            assert!(error < 1e-4, "{name} is off by {error:e}");
        }
    }
}

#[test]
fn shards_are_read_from_the_first() {
    let logits = |name| Model::load(fixture(name)).and_then(|model| model.logits(&[3, 1, 4]));
    assert_eq!(logits("shard-00001-of-00002.gguf").unwrap(), logits("llama.gguf").unwrap());
    assert_mentions(&refusal(logits("shard-00002-of-00002.gguf")), &["-00001-of-00002.gguf"]);
}

#[test]
fn what_is_not_read_is_refused_by_name_and_so_is_a_file_that_was_cut_off() {
    let (folder, sound) = (tempfile::tempdir().unwrap(), fs::read(fixture("llama.gguf")).unwrap());
    let load = |bytes: &[u8]| {
        // It has no extension, and a neighbour that is not its own.
        fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
        fs::write(folder.path().join("blob"), bytes).unwrap();
        Model::read(folder.path().join("blob"))
    };
    load(&sound).unwrap();
    let with = |text: &str, offset: usize, new: &[u8]| {
        let at = sound.windows(text.len()).position(|bytes| bytes == text.as_bytes()).unwrap();
        let mut bytes = sound.clone();
        bytes[at + text.len() + offset..][..new.len()].copy_from_slice(new);
        refusal(load(&bytes))
    };
    // A tensor's type follows its name, the number of its axes and their two lengths.
    assert_mentions(&with("blk.0.attn_q.weight", 20, &[23]), &["blk.0.attn_q.weight", "IQ4_XS"]);
    assert_mentions(&with("blk.0.attn_q.weight", 20, &[12]), &["Q4_K", "shape"]);
    assert_mentions(&with("blk.0.attn_q.weight", 4, &[0]), &["blk.0.attn_q.weight", "shape"]);
    assert_mentions(&with("token_embd.weight", 12, &[100]), &["overlap"]);
    assert_mentions(&with("general.architecture", 12, b"mamba"), &["mamba", "qwen3moe"]);
    assert_mentions(&with("llama.rope.freq_b", 0, b"e"), &["llama.rope.freq_bese"]);
    assert_mentions(&with("GGUF", 0, &[0, 0, 0, 3]), &["little-endian"]);
    assert_mentions(&with("GGUF", 4, &[255; 8]), &["damaged"]);
    for len in (4..sound.len() - 32).step_by(97) {
        assert_mentions(&refusal(load(&sound[..len])), &["cut off"]);
    }
    assert_mentions(&refusal(Model::load("absent.gguf")), &["no such file"]);
}

#[cfg(feature = "text")]
#[test]
fn a_files_tokenizer_gives_the_ids_of_llama_cpp() {
    use residuum::{Repo, text::Tokenizer};

    for (name, cases) in read_json(fixture("ids.json")).as_object().unwrap() {
        let tokenizer = Tokenizer::load(&Repo::open(fixture(name)).unwrap()).unwrap();
        for (text, expected) in cases.as_object().unwrap() {
            assert_eq!(tokenizer.encode(text, false).unwrap(), ids(expected), "{name}: {text:?}");
        }
    }
    let without = Tokenizer::load(&Repo::open(fixture("llama.gguf")).unwrap());
    assert_mentions(&refusal(without), &["no tokenizer", "--tokens"]);
}

#[cfg(feature = "analysis")]
#[test]
fn a_control_vector_is_for_the_stream_after_its_layers() {
    use residuum::{
        analysis::{Direction, changes::Vectors},
        text::{read_vectors_by_layer, write_control_vector},
    };

    let (folder, theirs) = (tempfile::tempdir().unwrap(), fixture("control-vector.gguf"));
    let (path, found) = (folder.path().join("own.gguf"), read_vectors_by_layer(&theirs).unwrap());
    assert_eq!(found.keys[1], (10, "direction.10".into()));
    write_control_vector(&path, found.keys.iter().map(|key| key.0).zip(found.rows.rows())).unwrap();
    assert_eq!(fs::read(&path).unwrap(), fs::read(theirs).unwrap());

    let (model, sides) =
        (Spec::tiny("llama").model(), [[Example::new([5, 17])], [Example::new([5, 18])]]);
    let between =
        |site| Direction::between(&model, &sides[0], &sides[1], site, &At::last(), &|_, _| ());
    let direction = between(SiteKind::ResidPre).unwrap();
    direction.save(&path, "").unwrap();
    let vectors = Vectors::read(&path, None, &model).unwrap();
    assert_eq!(vectors.site(), Some(SiteKind::ResidPost));
    assert_eq!(
        vectors.for_site(SiteKind::ResidPost.at(1), None, None).unwrap(),
        direction.vectors()[2]
    );
    assert_eq!(
        vectors.for_site(SiteKind::ResidPre.at(2), None, None).unwrap(),
        direction.vectors()[2]
    );
    assert_mentions(&refusal(between(SiteKind::MlpOut).unwrap().save(&path, "")), &["resid"]);
}
