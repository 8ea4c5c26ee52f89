//! The library's errors and warnings, as Python's.

use std::{any::Any, io};

use pyo3::{
    exceptions::{PyOSError, PyRuntimeError, PyValueError},
    prelude::*,
};
use residuum::Error;

pyo3::create_exception!(
    residuum,
    InputError,
    PyValueError,
    "An argument or a file does not fit the model, the prompt or a limit."
);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        // The kind chooses the subclass of `OSError`, such as `FileNotFoundError`.
        Error::Io { source, .. } => io::Error::new(source.kind(), message).into(),
        Error::Download { .. } => PyOSError::new_err(message),
        _ => InputError::new_err(message),
    }
}

pub fn of_panic(panic: Box<dyn Any + Send>) -> PyErr {
    let literal = panic.downcast_ref::<&str>().copied();
    let message = literal.or(panic.downcast_ref::<String>().map(String::as_str));
    PyRuntimeError::new_err(format!("this is a bug in residuum: {}", message.unwrap_or("a panic")))
}

pub fn warn(py: Python<'_>, message: &str) -> PyResult<()> {
    py.import("residuum._progress")?.call_method1("warn", (message,)).map(drop)
}
