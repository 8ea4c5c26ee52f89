//! `jacobian`: fitting a Jacobian lens.

use std::{sync::Arc, time::Instant};

use super::prelude::*;
use crate::{
    Indices,
    analysis::jacobian::{Fitting, JacobianLens},
};

method! {
    /// Fit a Jacobian lens on a corpus, for `lens --jacobian`.
    ///
    /// It gives the `layers` that have a matrix, and the number of `sequences`. Its product is a
    /// `JacobianLens`. A fit that was stopped goes on when it is started again.
    #[command(
        "jacobian", Computation, takes(FOR_CORPUS), without_figures(),
        example("--corpus text.txt --max-tokens 12800 --out lens.safetensors"),
    )]
    pub struct JacobianRequest {
        /// A text, which is cut into sequences. Each costs a backward pass for every dimension of the stream
        #[flag(kind(ValueKind::Corpus))]
        corpus: Records,
        cutting: Cutting,
        /// The layers that get a matrix [default: all before the last]
        layers: Option<Indices>,
        /// Leave out this many positions at each sequence's start
        skip: usize = Fitting::default().skip,
        /// The safetensors file to write. Until it is done, the sums so far are in FILE.partial
        out: OutputFile,
    }
}

fn run(workspace: &Workspace, request: &JacobianRequest) -> Result<Outcome> {
    let corpus = workspace.corpus(&request.corpus, &request.cutting, &|_, _| ())?;
    let model = workspace.model_for_corpus(&corpus)?;
    let count = model.dims().layers;
    let mut layers =
        request.layers.as_ref().map_or(Ok(Vec::new()), |layers| layers.among(count, "layer"))?;
    // A range may run to the last layer, which needs no matrix.
    if layers.len() > 1 {
        layers.retain(|layer| layer + 1 < count);
    }
    let (fitting, start) = (Fitting::default().layers(layers).skip(request.skip), Instant::now());
    let lens =
        JacobianLens::fit(&model, &corpus, &fitting, &request.out, &workspace.progress("fitting"))?;

    let mut layers = lens.layers(&model)?;
    layers.pop();
    let (sequences, seconds) =
        (lens.sequences().unwrap_or(0) as usize, start.elapsed().as_secs_f64());
    let mut outcome = Outcome::default();
    outcome.set_all(json!({"layers": layers, "sequences": sequences, "seconds": seconds}));
    outcome.view.text(format!(
        "Fitted {} on {}, in {seconds:.1} s",
        counted(layers.len(), "layer"),
        counted(sequences, "sequence")
    ));
    outcome.keep(Arc::new(lens));
    Ok(outcome)
}
