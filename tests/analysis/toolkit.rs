//! What a method of one's own is built from: checked products, tensor files, and an example of one.

use residuum::{
    Model,
    kernels::{Kernels, Matrix, Norm},
    tensors::{TensorFile, TensorWriter},
    weights::Qkv,
};

use crate::{
    common::{assert_mentions, refusal},
    corpus, tuned_lens,
};

#[test]
fn the_tuned_lens_comes_closer_to_the_model_than_the_logit_lens() {
    let model = Model::load("tests/reference/tiny/gpt2-relu").unwrap();
    let corpus = corpus(&model, 8);
    let divergences = tuned_lens::fit(&model, &corpus, 1, 30).unwrap();
    assert!(divergences[29] < 0.6 * divergences[0], "{divergences:?}");
    // After the last layer, the logit lens is the model itself.
    assert_eq!(tuned_lens::fit(&model, &corpus, 2, 1).unwrap(), [0.0]);
}

#[test]
fn wrong_shapes_are_refused_or_give_nan() {
    let kernels = Kernels::default();
    let mut matrix = Matrix::zeros(2, 3);
    let norm = Norm::rms(vec![1.0; 4], 1e-5);
    let refusals = [
        refusal(Matrix::stack(3, [&[1.0, 2.0][..]])),
        refusal(kernels.multiply(&matrix, matrix.weights())),
        refusal(kernels.multiply_transposed(&matrix, &matrix.transposed())),
        refusal(kernels.multiply_rows([&[1.0, 2.0][..]], matrix.weights(), Some(&[0.0]))),
        refusal(kernels.normalize_matrix(&norm, &matrix)),
        refusal(kernels.scale_of_norm(&norm, &[1.0])),
        refusal(kernels.norm_backward(&norm, &[1.0; 4], &mut [1.0])),
    ];
    refusals.iter().for_each(|message| assert_mentions(message, &["expected rows of"]));
    assert_mentions(&refusal(matrix.weights().slice_inputs(1..3)), &["0..2"]);
    assert_mentions(&refusal(matrix.weights().gather_outputs([3])), &["no output 3"]);
    assert_mentions(&refusal(matrix.add_matrix(&Matrix::zeros(3, 2))), &["[3, 2]"]);
    assert!(kernels.dot(&[1.0], &[1.0, 2.0]).is_err());
    assert!(kernels.add_scaled(&mut matrix[0], 1.0, &[1.0]).is_err());
}

#[test]
fn products_with_an_empty_side_are_their_bias() {
    let kernels = Kernels::default();
    for [rows, inputs, outputs] in [[0, 3, 2], [2, 0, 2], [2, 3, 0], [0, 0, 0]] {
        let input = Matrix::zeros(rows, inputs);
        let weights = Matrix::zeros(inputs, outputs);
        let bias = vec![7.0; outputs];
        let product = kernels.multiply_rows(input.iter(), weights.weights(), Some(&bias)).unwrap();
        assert_eq!(product.to_vec(), vec![7.0; rows * outputs]);
        assert_eq!(weights.transposed().rows(), outputs);
    }
}

#[test]
fn every_slice_of_interleaved_weights_is_right_or_refused() {
    let model = Model::load("tests/reference/tiny/neox-parallel").unwrap();
    let keys = model.block(0).unwrap().attention().projection(Qkv::Key).weights();
    let count = keys.output_count();
    let d_head = model.dims().d_head;
    let row: Vec<f32> = (0..keys.input_count()).map(|index| (index % 7) as f32).collect();
    let row = Matrix::of_row(&row);
    let whole = model.kernels().multiply(&row, keys).unwrap();
    for (start, end) in (0..=count).flat_map(|start| (start..=count).map(move |end| (start, end))) {
        let is_allowed = start % d_head == 0 || start % d_head + end - start <= d_head;
        let slice = keys.slice_outputs(start..end);
        assert_eq!(slice.is_ok(), is_allowed, "{start}..{end}");
        if let Ok(slice) = slice {
            assert_eq!(model.kernels().multiply(&row, slice).unwrap()[0], whole[0][start..end]);
        }
    }
}

#[test]
fn a_tensor_file_whose_values_do_not_fit_its_shapes_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.safetensors");
    let pair = || TensorWriter::new().tensor("a", &[2], vec![1.0, 2.0]);
    for (file, cause) in [
        (pair().tensor("b", &[2], vec![1.0]), "too few"),
        (pair().tensor("b", &[2], vec![1.0; 3]), "room for only 2"),
        (pair().streamed("b", &[1]), "too few"),
        (pair().streamed("b", &[usize::MAX, 2]), "too large"),
        (pair().tensor("a", &[0], vec![]), "taken"),
    ] {
        assert_mentions(&refusal(file.write(&path)), &[cause]);
    }
    let as_integers = pair().write_streamed(&path, |stream| stream.append_integers(0, &[]));
    assert_mentions(&refusal(as_integers), &["no tensor 0 of I32"]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);

    pair().write(&path).unwrap();
    let file = TensorFile::open(&path).unwrap();
    assert_mentions(&refusal(file.matrix("a")), &["not a matrix"]);
    assert_mentions(&refusal(file.values("b")), &["`b` is missing"]);
}
