//! The scenarios that also run on SoftRoCE, on the fake.

mod common;

macro_rules! tests {
    ($module:ident: $($scenario:ident)*) => {$(
        #[test]
        fn $scenario() {
            common::on_fake(Default::default(), |fake| {
                common::$module::$scenario(&common::open(fake, 0));
            });
        }
    )*};
}
for_each_scenario!(tests);
