//! Holds three conversations at once, each steered by another amount along one direction.
//!
//! It needs none of the crate's features, so it reads and prints token ids. Each line of input is a
//! turn, which every conversation answers. The first needs two tokens or more:
//!
//! ```sh
//! echo 40 892 326 | cargo run --release --no-default-features --example chat -- openai-community/gpt2
//! ```

use std::error::Error;

use residuum::{Model, Sequence, SiteKind, top_tokens};

const FACTORS: [f32; 3] = [0.0, 0.1, -0.1];
const LONGEST_REPLY: usize = 16;

/// One conversation for each factor, all of which go on from the same opening.
pub fn conversations(model: &Model, opening: &[u32]) -> residuum::Result<Vec<Sequence<'static>>> {
    let site = SiteKind::ResidPre.at(model.dims().layers / 2);
    let mut shared = [model.sequence()];
    let output = model.step(&mut shared, &[opening], &[site])?;
    // The direction is the stream at the opening's last token, so a factor makes that more or less present.
    let direction = &output[0].reads()[0][opening.len() - 1];
    let steered = |factor: f32| {
        let (mut sequence, direction) = (shared[0].fork(), direction.to_vec());
        sequence.on_each(site, move |_position, row| {
            row.iter_mut().zip(&direction).for_each(|(value, along)| *value += factor * along);
        });
        sequence
    };
    Ok(FACTORS.map(steered).into())
}

/// Appends a turn to every conversation, and then its greedy reply. Each step is one batch.
pub fn answer(
    model: &Model,
    all: &mut [Sequence],
    turn: &[u32],
) -> residuum::Result<Vec<Vec<u32>>> {
    let mut replies = vec![Vec::new(); all.len()];
    let mut outputs = model.step(all, &vec![turn; all.len()], &[])?;
    for _ in 0..LONGEST_REPLY {
        // A conversation that is given no token stands still, and gets no logits.
        let mut next = vec![Vec::new(); all.len()];
        for ((reply, next), output) in replies.iter_mut().zip(&mut next).zip(&outputs) {
            if reply.last().is_none_or(|last| !model.stop_tokens().contains(last)) {
                next.push(top_tokens(output.logits().as_slice(), 1)?[0].0);
                reply.extend(&*next);
            }
        }
        outputs = model.step(all, &Vec::from_iter(next.iter().map(Vec::as_slice)), &[])?;
    }
    Ok(replies)
}

fn main() -> Result<(), Box<dyn Error>> {
    let model =
        Model::load(std::env::args().nth(1).ok_or("give a model's folder, or a cached id")?)?;
    let mut all = Vec::new();
    for line in std::io::stdin().lines() {
        let turn: Vec<u32> = line?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        let Some((last, opening)) = turn.split_last() else { continue };
        let is_first = all.is_empty();
        if is_first {
            all = conversations(&model, opening)?;
        }
        let new = if is_first { std::slice::from_ref(last) } else { &turn };
        for (factor, reply) in FACTORS.iter().zip(answer(&model, &mut all, new)?) {
            println!("{factor:+.1}: {reply:?}");
        }
    }
    Ok(())
}
