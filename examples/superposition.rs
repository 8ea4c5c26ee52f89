//! Superposition (Elhage et al. 2022): more sparse features than dimensions. No single neuron
//! stands for one, and a sparse autoencoder finds them again.

use rand_pcg::{Pcg64, rand_core::RngCore};
use residuum::{
    Activations, Result,
    analysis::sae::{Training, train_on},
};

/// The features that are present in each row.
const ACTIVE: usize = 3;

/// The shares of the planted features that something lies along, at a cosine above 0.9.
pub struct Findings {
    /// A neuron: one of the dimensions.
    pub by_neurons: f64,
    /// One of the autoencoder's directions.
    pub by_autoencoder: f64,
    /// The features that move a neuron by at least half as much as its strongest does, on average.
    pub mixed: f64,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Plants `count` random directions in `width` dimensions, and trains for `steps`.
pub fn study(width: usize, count: usize, steps: usize) -> Result<Findings> {
    let mut random = Pcg64::new(0, 0);
    let mut uniform = || (random.next_u32() >> 8) as f32 / (1 << 24) as f32;
    let mut planted: Vec<Vec<f32>> =
        (0..count).map(|_| (0..width).map(|_| uniform() - 0.5).collect()).collect();
    for direction in &mut planted {
        let length = dot(direction, direction).sqrt();
        direction.iter_mut().for_each(|x| *x /= length);
    }
    let mut rows = vec![0.0; 300 * count * width];
    for row in rows.chunks_mut(width) {
        for _ in 0..ACTIVE {
            let (direction, size) =
                (&planted[(uniform() * count as f32) as usize], 0.5 + uniform());
            row.iter_mut().zip(direction).for_each(|(x, along)| *x += size * along);
        }
    }

    let mut settings = Training::default();
    (settings.features, settings.active) = (Some(count * 3 / 2), ACTIVE);
    (settings.steps, settings.batch, settings.rate) = (steps, 256, 0.005);
    let sae = train_on(&Activations::new(rows, width)?, &settings)?;
    let learned =
        (0..sae.features()).map(|feature| sae.direction(feature)).collect::<Result<Vec<_>>>()?;

    let share = |found: &dyn Fn(&[f32]) -> bool| {
        planted.iter().filter(|own| found(own)).count() as f64 / count as f64
    };
    let sharing = |neuron: usize| {
        let strongest = planted.iter().map(|own| own[neuron].abs()).fold(0.0, f32::max);
        share(&|own| own[neuron].abs() >= strongest / 2.0) * count as f64
    };
    Ok(Findings {
        by_neurons: share(&|own| own.iter().any(|x| x.abs() > 0.9)),
        by_autoencoder: share(&|own| {
            learned.iter().any(|found| dot(own, found) > 0.9 * dot(found, found).sqrt())
        }),
        mixed: (0..width).map(sharing).sum::<f64>() / width as f64,
    })
}

fn main() -> Result<()> {
    let (width, count) = (64, 256);
    let found = study(width, count, 5000)?;
    println!(
        "{count} features in {width} dimensions; each neuron mixes {:.0} of them",
        found.mixed
    );
    println!("Along a neuron: {:.0}%", 100.0 * found.by_neurons);
    println!("Along a direction of the autoencoder: {:.0}%", 100.0 * found.by_autoencoder);
    Ok(())
}
