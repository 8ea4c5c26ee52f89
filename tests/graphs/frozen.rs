//! The frozen model, run forward from its weights. It shares nothing with the backward pass.

use residuum::{
    Model, Site,
    SiteKind::{self, *},
    Trace,
    kernels::Norm,
    weights::{Linear, Qkv},
};

use crate::{dictionary::Dictionary, dot};

/// A row for each position.
pub type Rows = Vec<Vec<f32>>;

/// A vector that is written at one position: at `Embed`, or at a layer's `MlpOut` or `PleOut`.
pub struct Write {
    pub site: Site,
    pub position: usize,
    pub vector: Vec<f32>,
}

pub struct Frozen<'a> {
    pub model: &'a Model,
    pub trace: &'a Trace,
    pub dictionary: Option<&'a Dictionary>,
}

fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

impl Frozen<'_> {
    pub fn recorded(&self, site: Site) -> Rows {
        self.trace.activations(site).unwrap().rows().map(<[f32]>::to_vec).collect()
    }

    pub fn input(&self) -> SiteKind {
        self.dictionary.map_or(MlpNormed, Dictionary::input)
    }

    fn output(&self) -> SiteKind {
        let is_before_norm = self.dictionary.is_none_or(|any| any.hooks[1] == "mlp.hook_out");
        if is_before_norm && self.model.has_site(MlpRaw.at(0)) { MlpRaw } else { MlpOut }
    }

    /// What each layer's features read and then what the unembedding reads, when the only things in
    /// the stream are the constants and `writes`.
    pub fn run(&self, writes: &[Write]) -> Vec<Rows> {
        let write = |site: Site, rows: &mut Rows| {
            for write in writes.iter().filter(|write| write.site == site) {
                add(&mut rows[write.position], &write.vector);
            }
        };
        let mut stream = vec![vec![0.0; self.model.dims().d_model]; self.trace.tokens().len()];
        if self.model.has_site(PosEmbed.at(0)) {
            stream = self.recorded(PosEmbed.at(0));
        }
        write(Embed.at(0), &mut stream);
        let (mut inputs, mut values) = (Vec::new(), Vec::new());
        for (layer, block) in self.model.blocks().iter().enumerate() {
            let before = stream.clone();
            let attended = self.attention(layer, &stream, &mut values);
            stream.iter_mut().zip(&attended).for_each(|(row, term)| add(row, term));
            let Some(mlp) = block.mlp() else { continue };
            let read = if block.is_parallel() { before } else { stream.clone() };
            let input = match self.input() {
                MlpIn => read,
                kind => self.norm(mlp.norm_before(), MlpIn.at(layer), &read, kind == MlpNormed),
            };
            let mut output = self.constant_output(layer, &input);
            write(MlpOut.at(layer), &mut output);
            if self.output() == MlpRaw {
                output = self.norm(mlp.norm_after(), MlpRaw.at(layer), &output, true);
            }
            stream.iter_mut().zip(&output).for_each(|(row, term)| add(row, term));
            write(PleOut.at(layer), &mut stream);
            stream.iter_mut().flatten().for_each(|x| *x *= block.scale());
            inputs.push(input);
        }
        inputs.push(self.norm(Some(self.model.final_norm()), Final.at(0), &stream, true));
        inputs
    }

    /// What no node writes: the bias, the skip path, and at position 0 all the rest.
    fn constant_output(&self, layer: usize, input: &Rows) -> Rows {
        let own = self.dictionary.map(|dictionary| &dictionary.layers[layer]);
        let skip = |row: &[f32]| match own.and_then(|own| own.skip.as_ref()) {
            Some(skip) => skip.iter().map(|weights| dot(weights, row) as f32).collect(),
            None => vec![0.0; row.len()],
        };
        let mlp = self.model.mlp(layer).unwrap();
        let of_mlp = mlp.output_bias().unwrap_or_default();
        let mut rows: Rows = input.iter().map(|row| skip(row)).collect();
        rows[1..].iter_mut().for_each(|row| add(row, own.map_or(of_mlp, |own| &own.decoder_bias)));
        // The experts' weights are held, so what their biases add is constant too.
        if let (None, Some(biases)) = (own, mlp.biases_of_experts()) {
            let by_dimension = biases.weights().gather_outputs(0..input[0].len()).unwrap();
            for (row, weights) in rows.iter_mut().zip(self.recorded(Routing.at(layer))).skip(1) {
                let sums = by_dimension.iter().map(|biases| dot(biases, &weights) as f32);
                add(row, &sums.collect::<Vec<_>>());
            }
        }
        let skipped = skip(&self.recorded(self.input().at(layer))[0]);
        add(&mut rows[0], &self.recorded(self.output().at(layer))[0]);
        add(&mut rows[0], &skipped.iter().map(|x| -x).collect::<Vec<_>>());
        rows
    }

    /// `values` has those of each layer before, since a later one may read them.
    fn attention(&self, layer: usize, stream: &Rows, values: &mut Vec<Rows>) -> Rows {
        let attention = self.model.blocks()[layer].attention();
        let normed = self.norm(attention.norm_before(), ResidPre.at(layer), stream, true);
        let read = self.model.attended(layer, Qkv::Value).layer().unwrap();
        values.push(values.get(read).cloned().unwrap_or_else(|| {
            let projected = self.project(attention.projection(Qkv::Value), &normed);
            self.norm(attention.head_norm(Qkv::Value), V.at(layer), &projected, true)
        }));
        let mut z = match attention.is_recurrent() {
            true => self.recurrence(layer, &values[layer]),
            false => self.mix(layer, &values[layer]),
        };
        if self.model.has_site(AttnGate.at(layer)) {
            z = self.norm(attention.norm_before_gate(), Ungated.at(layer), &z, true);
            for (z, gate) in z.iter_mut().flatten().zip(self.recorded(AttnGate.at(layer)).concat())
            {
                *z *= sigmoid(gate) * if attention.is_recurrent() { gate } else { 1.0 };
            }
        }
        let output = self.project(attention.output(), &z);
        self.norm(attention.norm_after(), AttnRaw.at(layer), &output, true)
    }

    fn mix(&self, layer: usize, values: &Rows) -> Rows {
        let dims = self.model.dims().of_layer(layer);
        let mut z = vec![vec![0.0; dims.heads * dims.d_head]; values.len()];
        for (z, pattern) in z.iter_mut().zip(self.recorded(Pattern.at(layer))) {
            for (head, weights) in pattern.chunks(values.len()).enumerate() {
                for (weight, value) in weights.iter().zip(values) {
                    let value = value[dims.columns(dims.kv_head(head))].iter();
                    add(&mut z[dims.columns(head)], &Vec::from_iter(value.map(|x| weight * x)));
                }
            }
        }
        z
    }

    /// A DeltaNet in which only the values move, and the sigmoid of their SiLU does not.
    fn recurrence(&self, layer: usize, values: &Rows) -> Rows {
        let dims = self.model.dims();
        let attention = self.model.blocks()[layer].attention();
        let recorded = |kind: SiteKind| self.recorded(kind.at(layer));
        let convolve = |input: Qkv, rows: &Rows, at: usize, channel: usize| -> f32 {
            let taps = attention.convolution(input).unwrap().iter();
            taps.zip(rows[..=at].iter().rev()).map(|(tap, row)| tap[channel] * row[channel]).sum()
        };
        let mut z = vec![Vec::new(); values.len()];
        for (head, &[rate, offset]) in attention.decays().unwrap().iter().enumerate() {
            let mut state = Rows::new();
            for (at, z) in z.iter_mut().enumerate() {
                let [q, k, v] = Qkv::ALL.map(|input| {
                    let (held, own) = (recorded(input.kind()), dims.of_layer(layer));
                    let moving = if input == Qkv::Value { values } else { &held };
                    let channels =
                        input.kind().at(layer).columns(dims, own.head_read_by(head, input));
                    Vec::from_iter(channels.map(|channel| {
                        convolve(input, moving, at, channel)
                            * sigmoid(convolve(input, &held, at, channel))
                    }))
                });
                let [q, k] = [q, k].map(|own| {
                    let length = (dot(&own, &own) + 1e-6).sqrt() as f32;
                    Vec::from_iter(own.iter().map(|x| x / length))
                });
                let alpha = (-rate * (recorded(Decay)[at][head] + offset).exp().ln_1p()).exp();
                let beta = sigmoid(recorded(Strength)[at][head]);
                state.resize(v.len(), vec![0.0; k.len()]);
                for (column, value) in state.iter_mut().zip(v) {
                    let lacking = beta * (value - alpha * dot(column, &k) as f32);
                    column.iter_mut().zip(&k).for_each(|(x, key)| *x = alpha * *x + lacking * key);
                    z.push(dot(column, &q) as f32 / (q.len() as f32).sqrt());
                }
            }
        }
        z
    }

    fn project(&self, linear: &Linear, rows: &Rows) -> Rows {
        let rows = rows.iter().map(Vec::as_slice);
        let product = self.model.kernels().multiply_rows(rows, linear.weights(), linear.bias());
        product.unwrap().iter().map(<[f32]>::to_vec).collect()
    }

    /// A norm with the scale that it had on the values at `site`. It may be a norm for each head.
    pub fn norm(&self, norm: Option<&Norm>, site: Site, rows: &Rows, has_gain: bool) -> Rows {
        let Some(norm) = norm else { return rows.clone() };
        let one = |(row, recorded): (&[f32], &[f32])| -> Vec<f32> {
            let scale = self.model.kernels().scale_of_norm(norm, recorded).unwrap();
            let mean =
                if norm.is_centred() { row.iter().sum::<f32>() / row.len() as f32 } else { 0.0 };
            let unit = row.iter().map(|x| (x - mean) * scale);
            let with_gain = unit.clone().zip(norm.gain()).zip(norm.bias());
            if has_gain {
                with_gain.map(|((x, gain), bias)| x * gain + bias).collect()
            } else {
                unit.collect()
            }
        };
        let width = norm.gain().len();
        let by_part = |(row, recorded): (&Vec<f32>, Vec<f32>)| {
            row.chunks(width).zip(recorded.chunks(width)).flat_map(one).collect()
        };
        rows.iter().zip(self.recorded(site)).map(by_part).collect()
    }
}
