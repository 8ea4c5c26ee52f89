//! Random transcoders as plain numbers, and circuit-tracer's files of them.

use std::{fs, path::Path};

use residuum::{
    Model, SiteKind, analysis::sae::Transcoders, kernels::Matrix, tensors::TensorWriter,
};

use crate::common::Random;

pub const FEATURES: usize = 11;

pub struct Layer {
    pub encoder: Matrix,
    pub encoder_bias: Vec<f32>,
    pub thresholds: Vec<f32>,
    /// One for each layer that it writes at, with a row for each feature.
    pub decoders: Vec<Matrix>,
    pub decoder_bias: Vec<f32>,
    /// A row for each output.
    pub skip: Option<Matrix>,
}

pub struct Dictionary {
    pub layers: Vec<Layer>,
    pub hooks: [&'static str; 2],
    pub crosses_layers: bool,
}

impl Dictionary {
    pub fn random(model: &Model, hooks: [&'static str; 2], skips: bool, crosses: bool) -> Self {
        let dims = model.dims();
        let mut random = Random::new(11);
        let mut layer = |layer| {
            let mut matrix = |rows: usize| {
                let values = random.floats(rows * dims.d_model, 0.3);
                Matrix::stack(dims.d_model, values.chunks(dims.d_model)).unwrap()
            };
            let reach = if crosses { dims.layers - layer } else { 1 };
            Layer {
                encoder: matrix(FEATURES),
                decoders: (0..reach).map(|_| matrix(FEATURES)).collect(),
                skip: skips.then(|| matrix(dims.d_model)),
                encoder_bias: random.floats(FEATURES, 0.3),
                thresholds: random.floats(FEATURES, 0.2).into_iter().map(f32::abs).collect(),
                decoder_bias: random.floats(dims.d_model, 0.3),
            }
        };
        Self { layers: (0..dims.layers).map(&mut layer).collect(), hooks, crosses_layers: crosses }
    }

    pub fn input(&self) -> SiteKind {
        match self.hooks[0] {
            "mlp.hook_in" => SiteKind::MlpNormed,
            "ln2.hook_normalized" => SiteKind::MlpUnit,
            _ => SiteKind::MlpIn,
        }
    }

    pub fn config(&self) -> String {
        let kind = if self.crosses_layers { "cross_layer_transcoder" } else { "transcoder_set" };
        let [input, output] = self.hooks;
        format!(
            "model_kind: {kind}\nfeature_input_hook: {input}\nfeature_output_hook: '{output}'\n"
        )
    }

    pub fn write(&self, folder: &Path) {
        fs::write(folder.join("config.yaml"), self.config()).unwrap();
        for (number, layer) in self.layers.iter().enumerate() {
            let suffix = if self.crosses_layers { format!("_{number}") } else { String::new() };
            let name = |name: &str| format!("{name}{suffix}");
            let threshold =
                if self.crosses_layers { "threshold" } else { "activation_function.threshold" };
            let mut tensors = (layer.biases(&name("b_enc"), &name("b_dec")))
                .matrix(&name("W_enc"), &layer.encoder)
                .tensor(&name(threshold), &[FEATURES], &layer.thresholds);
            if let Some(skip) = &layer.skip {
                tensors = tensors.matrix("W_skip", skip);
            }
            let path = |name: String| folder.join(format!("{name}.safetensors"));
            if self.crosses_layers {
                tensors.write(path(name("W_enc"))).unwrap();
                let decoders = layer.stacked_decoders(TensorWriter::new(), &name("W_dec"), 0);
                decoders.write(path(name("W_dec"))).unwrap();
            } else {
                let tensors = tensors.matrix("W_dec", &layer.decoders[0]);
                tensors.write(path(format!("layer_{number}"))).unwrap();
            }
        }
    }

    pub fn load(&self, model: &Model) -> (tempfile::TempDir, Transcoders) {
        let folder = tempfile::tempdir().unwrap();
        self.write(folder.path());
        let transcoders = Transcoders::load(folder.path(), model, |_, _, _| ()).unwrap();
        (folder, transcoders)
    }
}

impl Layer {
    pub fn biases(&self, of_encoder: &str, of_decoder: &str) -> TensorWriter<'_> {
        let tensors = TensorWriter::new().tensor(of_encoder, &[FEATURES], &self.encoder_bias);
        tensors.tensor(of_decoder, &[self.decoder_bias.len()], &self.decoder_bias)
    }

    /// Adds the decoders as `[features, layers, d_model]`, after some layers that must not be used.
    pub fn stacked_decoders<'a>(
        &self,
        tensors: TensorWriter<'a>,
        name: &str,
        unused: usize,
    ) -> TensorWriter<'a> {
        let width = self.decoder_bias.len();
        let mut values = Vec::new();
        for feature in 0..FEATURES {
            values.extend(vec![f32::NAN; unused * width]);
            self.decoders.iter().for_each(|decoder| values.extend(&decoder[feature]));
        }
        tensors.tensor(name, &[FEATURES, unused + self.decoders.len(), width], values)
    }
}
