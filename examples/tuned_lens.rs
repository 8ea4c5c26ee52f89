//! A tuned lens (Belrose et al. 2023), written on the public API alone.
//!
//! The logit lens reads a middle layer as if it were the last. A tuned lens first passes the stream
//! through a learned map, `x + x · A`, fitted so that the prediction matches the model's own.
//!
//! Run it with `cargo run --release --example tuned_lens -- MODEL TEXT_FILE`.

use residuum::{
    Corpus, Error, Model, Repo, Result,
    kernels::Matrix,
    text::{TextCorpus, Tokenizer},
};

/// The length of the first step, as a Frobenius norm. Later steps shrink to nothing.
const FIRST_STEP: f32 = 0.5;

/// Fits the map of the stream after some layers. Returns the mean KL divergence from the model's
/// prediction before each step, so the first is the plain logit lens's.
pub fn fit(model: &Model, corpus: &dyn Corpus, layers: usize, steps: usize) -> Result<Vec<f64>> {
    let kernels = model.kernels();
    let width = model.dims().d_model;
    let log_softmax = |_, logits: &[f32]| -> Vec<f32> {
        let log_sum = kernels.log_sum_exp(logits) as f32;
        logits.iter().map(|logit| logit - log_sum).collect()
    };
    let sites = [model.stream(layers), model.stream(model.dims().layers)];
    let mut map = Matrix::zeros(width, width);
    let mut divergences = Vec::new();
    for step in 0..steps {
        let mut gradient = Matrix::zeros(width, width);
        let mut divergence = 0.0;
        let mut positions = 0;
        model.collect(corpus, &sites, |tokens, tables| {
            let stream = Matrix::stack(width, tables[0].rows())?;
            let mut mapped = kernels.multiply(&stream, map.weights())?;
            mapped.add_matrix(&stream)?;
            let targets = model.unembed(&tables[1].rows().collect::<Vec<_>>(), log_softmax)?;
            let mut errors = model.unembed(&mapped.iter().collect::<Vec<_>>(), log_softmax)?;
            // The divergence's gradient at the logits is the difference of the probabilities.
            for (lens, target) in errors.iter_mut().flatten().zip(targets.iter().flatten()) {
                divergence += f64::from(target.exp() * (target - *lens));
                *lens = lens.exp() - target.exp();
            }
            positions += tokens.len();
            // It goes back through the unembedding, the final norm and the map.
            let unembedding = model.unembedding().weights().transposed();
            let mut back =
                kernels.multiply_rows(errors.iter().map(|row| &row[..]), unembedding, None)?;
            for (input, row) in mapped.iter().zip(back.rows_mut()) {
                kernels.norm_backward(model.final_norm(), input, row)?;
            }
            gradient.add_matrix(&kernels.multiply(&stream.transposed(), back.weights())?)
        })?;
        divergences.push(divergence / positions as f64);
        let size = gradient.iter().map(|row| kernels.dot(row, row)).sum::<Result<f32>>()?.sqrt();
        let rate = FIRST_STEP * (1.0 - step as f32 / steps as f32) / size.max(f32::MIN_POSITIVE);
        for (row, gradient) in map.rows_mut().into_iter().zip(gradient.iter()) {
            kernels.add_scaled(row, -rate, gradient)?;
        }
    }
    Ok(divergences)
}

fn main() -> Result<()> {
    let [_, name, text] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::Input("give a model and a text file".into()));
    };
    let repo = Repo::open(name)?;
    let model = Model::from_repo(&repo)?;
    let tokenizer = Tokenizer::load(&repo)?;
    let corpus = TextCorpus::open(text, &tokenizer, 64, None)?.tokens(0..1024);
    println!("KL from the model's prediction, on the text that the lens is fitted to:");
    for layers in 0..model.dims().layers {
        let kl = fit(&model, &corpus, layers, 30)?;
        println!("after {layers} layers: logit lens {:.3}, tuned lens {:.3}", kl[0], kl[29]);
    }
    Ok(())
}
