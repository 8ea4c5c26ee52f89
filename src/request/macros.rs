//! The macros that declare a request, and a choice among names.

/// Declares a struct whose fields are parameters.
///
/// A field's doc comment is its help, and what follows `=` is its default. Without one, an `Option`,
/// a `bool` or a `Vec` may be left out, and any other [`Argument`](super::Argument) is required. A
/// field that is a request itself brings all its parameters. `#[flag(…)]` lists calls of
/// [`Parameter`](super::Parameter)'s methods:
///
/// ```text
/// request! {
///     /// Which tokens are listed.
///     pub struct Listing {
///         /// How many tokens to list
///         #[flag(value("K"), within(1..), excludes(&["all"]))]
///         top: usize = 10,
///         /// List them all
///         all: bool,
///     }
/// }
/// ```
macro_rules! request {
    (
        $(#[doc = $about:literal])+
        pub struct $name:ident {$(
            $(#[doc = $help:literal])*
            $(#[flag($($rule:ident $arguments:tt),* $(,)?)])?
            $field:ident: $type:ty $(= $default:expr)?
        ),* $(,)?}
    ) => {
        $(#[doc = $about])+
        #[derive(Clone, Debug)]
        #[allow(missing_docs, reason = "a field that is a request is documented by its type")]
        pub struct $name {$(
            $(#[doc = $help])*
            pub $field: $type,
        )*}

        #[allow(clippy::derivable_impls, reason = "only some requests have defaults of their own")]
        impl Default for $name {
            fn default() -> Self {
                Self {$($field: $crate::request::request!(@default $($default)?),)*}
            }
        }

        impl $crate::request::Request for $name {}

        impl $crate::request::Part for $name {
            fn describe(&self, _: $crate::request::Parameter, list: &mut Vec<$crate::request::Parameter>) {$(
                let own = $crate::request::Parameter::new(
                    $crate::request::request!(@name $field),
                    concat!($($help, "\n"),*),
                );
                let own = own.defaulted(!stringify!($($default)?).is_empty());
                self.$field.describe(own $($(.$rule $arguments)*)?, list);
            )*}

            fn fill(&mut self, _: &'static str, arguments: &mut $crate::request::Arguments) -> $crate::Result<()> {
                $(self.$field.fill($crate::request::request!(@name $field), arguments)?;)*
                Ok(())
            }

            fn state(&self, _: &'static str, list: &mut Vec<$crate::request::Setting>) {
                $(self.$field.state($crate::request::request!(@name $field), list);)*
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $crate::request::by_name($crate::request::Request::settings(self)).serialize(serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let object = serde::Deserialize::deserialize(deserializer)?;
                $crate::request::from_json(object).map_err(serde::de::Error::custom)
            }
        }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@name $field:ident) => { stringify!($field).trim_start_matches("r#") };
}
pub(crate) use request;

/// Declares an enum that is an [`Argument`](super::Argument). Each variant has the name that is typed
/// for it, and its doc comment is its help.
macro_rules! choices {
    (
        $(#[doc = $about:literal])+
        pub enum $name:ident {$(#[doc = $help:literal] $variant:ident = $typed:literal),+ $(,)?}
    ) => {
        $(#[doc = $about])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {$(#[doc = $help] $variant),+}

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(match self {$(Self::$variant => $typed),+})
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                $crate::error::by_name("choice", text, [$(($typed, Self::$variant)),+])
            }
        }

        $crate::request::parsed_argument!($name, Choice, "NAME", [$(($typed, $help)),+]);
    };
}
pub(crate) use choices;
