// Not a module: it must run before the first paint, or a dark page would flash white.
{
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
  const root = document.documentElement;
  let chosen = null;

  const apply = () => (root.dataset.theme = chosen || systemTheme());

  // Switching back to the system's theme follows the system again.
  const toggle = () => {
    const other = root.dataset.theme === "dark" ? "light" : "dark";
    chosen = other === systemTheme() ? "" : other;
    apply();
    try {
      localStorage.setItem("stretto.theme", chosen);
    } catch {
      // Storage is blocked: the choice lasts as long as the page.
    }
  };

  try {
    chosen = localStorage.getItem("stretto.theme");
  } catch {
    // Storage is blocked: follow the system.
  }
  apply();
  systemIsDark.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").addEventListener("click", toggle);
  });
}
