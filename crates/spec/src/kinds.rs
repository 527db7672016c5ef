//! The macro that lists the kinds of a table, such as the kinds of fault and the kinds of workload.

/// Declares an enum with one variant for each value of a table's `kind` key, and the module of each variant.
///
/// ```text
/// spec::kinds! {
///     /// A kind of fault, with its own keys.
///     pub enum FaultKind: dyn ServiceFault {
///         "kill" => Kill(kill::KillFault),
///         "cpu-load" => CpuLoad(cpu_load::CpuLoadFault),
///     }
/// }
/// ```
///
/// Each struct holds the keys of its kind. It has named fields, or `{}` for none, and no `flatten`. It derives
/// `Clone`, `Serialize`, `Deserialize` and `JsonSchema`, and implements the trait, to which the enum dereferences.
/// The enum is serialised as it is written in an experiment file, with the kind's keys beside `kind`.
#[macro_export]
macro_rules! kinds {
    (
        $(#[$meta:meta])*
        pub enum $enum:ident: dyn $trait:path {
            $($name:literal => $variant:ident($module:ident::$keys:ident),)*
        }
    ) => {
        $(pub mod $module;)*

        $(#[$meta])*
        #[derive(Clone, ::serde::Serialize, ::serde::Deserialize, ::schemars::JsonSchema)]
        #[serde(tag = "kind")]
        pub enum $enum {
            $(#[serde(rename = $name)] $variant($module::$keys),)*
        }

        impl $enum {
            /// Every value that the key `kind` can have.
            pub const NAMES: &'static [&'static str] = &[$($name),*];

            /// The value of the key `kind`.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)*
                }
            }

            /// Removes `kind` and that kind's keys from the table, and deserialises them.
            ///
            /// Fails if the table has any other key but the `common_keys`. For that error, `describe` turns the name
            /// of the kind into a phrase such as "a kill fault".
            pub fn extract(
                table: &mut $crate::ConfigTable,
                common_keys: &[&'static str],
                describe: impl Fn(&str) -> String,
            ) -> ::std::result::Result<Self, $crate::ConfigError> {
                let all_keys = || [common_keys, $($crate::keys_of::<$module::$keys>()),*].concat();
                match table.remove_kind(Self::NAMES, all_keys)? {
                    $($name => {
                        let allowed = [$crate::keys_of::<$module::$keys>(), common_keys].concat();
                        table.require_keys_among(&allowed, &describe($name), all_keys)?;
                        table.extract().map(Self::$variant).map_err(|error| error.naming_table(&describe($name)))
                    })*
                    other => unreachable!("{other} is not in NAMES"),
                }
            }
        }

        impl ::std::ops::Deref for $enum {
            type Target = dyn $trait;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$variant(kind) => kind,)*
                }
            }
        }
    };
}
