//! Ablates one head of GPT-2, and prints what that does to a prediction.

use residuum::{Intervention, Model, Repo, Run, SiteKind, text::Tokenizer};

fn main() -> residuum::Result<()> {
    let repo = Repo::open("openai-community/gpt2")?;
    let (model, tokenizer) = (Model::from_repo(&repo)?, Tokenizer::load(&repo)?);
    let prompt = "When Mary and John went to the store, John gave a drink to";
    let trace = model.trace(&tokenizer.encode(prompt, false)?)?;
    let mary = tokenizer.encode_continuation(" Mary")?[0] as usize;
    let john = tokenizer.encode_continuation(" John")?[0] as usize;

    let ablation = Intervention::zero(SiteKind::Z.at(8)).head(10);
    let before = model.run(Run::resume(&trace))?;
    let after = model.run(Run::resume(&trace).with(ablation))?;
    for (name, output) in [("with head 8.10", before), ("without it", after)] {
        let logits = output.logits().as_slice();
        println!("{name}: Mary leads John by {:.2}", logits[mary] - logits[john]);
    }
    Ok(())
}
